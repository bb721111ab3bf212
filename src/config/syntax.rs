//! What the parts of `Options` have in common in how they are written and layered.

use clap::builder::BoolishValueParser;
use clap::{Arg, ValueEnum};
use serde::{Deserialize, Deserializer};

use super::values::Text;

/// Builds `Self` from the fields of `$first`, and takes those that are not set there from `$second`. Each field is
/// an `Option`, or a part with an `or` of its own. Leaving one out does not compile.
macro_rules! first_set {
    ($first:ident, $second:ident, { $($field:ident),* $(,)? }) => {
        Self { $($field: $first.$field.or($second.$field)),* }
    };
}
pub(super) use first_set;

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Switch {
    On,
    Off,
}

pub trait BooleanFlag {
    /// Makes `--flag` mean true, and lets `--flag=false` turn off what a variable or the file has turned on.
    fn boolean(self) -> Self;
}

impl BooleanFlag for Arg {
    fn boolean(self) -> Self {
        self.num_args(0..=1)
            .require_equals(true)
            .default_missing_value("true")
            .value_parser(BoolishValueParser::new())
            .hide_possible_values(true)
            .value_name("BOOL")
    }
}

/// For an address, which may be a bare port.
pub fn text_or_number<'de, D: Deserializer<'de>>(input: D) -> Result<Option<String>, D::Error> {
    Ok(Some(Text::deserialize(input)?.into_string()))
}

/// For a flag that may be repeated.
pub fn one_or_many<'de, D: Deserializer<'de>, T: Deserialize<'de>>(input: D) -> Result<Option<Vec<T>>, D::Error> {
    #[derive(Deserialize)]
    #[serde(untagged, expecting = "expected text in quotes, or a list of such")]
    enum OneOrMany<T> {
        One(T),
        Many(Vec<T>),
    }
    Ok(Some(match OneOrMany::deserialize(input)? {
        OneOrMany::One(one) => vec![one],
        OneOrMany::Many(many) => many,
    }))
}

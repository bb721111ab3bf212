//! Finds out which keys a table of the config file may have, from the type that it is read into.

use serde::de::value::Error;
use serde::de::{DeserializeOwned, Error as _, Visitor};
use serde::{Deserializer, forward_to_deserialize_any};

/// `T` must be a struct that derives `Deserialize`.
pub fn keys_of<T: DeserializeOwned>() -> &'static [&'static str] {
    let mut keys: &[&str] = &[];
    // It always fails, once it has seen the keys.
    let _ = T::deserialize(KeyRecorder(&mut keys));
    debug_assert!(!keys.is_empty(), "only a struct has keys");
    keys
}

/// The valid key that `unknown` is most like.
pub fn nearest(unknown: &str, valid: &[&'static str]) -> &'static str {
    let unknown = unknown.to_lowercase().replace('_', "-");
    let likeness = |key: &str| strsim::jaro_winkler(&unknown, key);
    valid.iter().copied().max_by(|a, b| likeness(a).total_cmp(&likeness(b))).unwrap_or_default()
}

/// A derived `Deserialize` tells its deserializer the names of its fields. This one keeps them.
struct KeyRecorder<'a>(&'a mut &'static [&'static str]);

impl<'de> Deserializer<'de> for KeyRecorder<'_> {
    type Error = Error;

    fn deserialize_struct<V: Visitor<'de>>(
        self,
        _name: &'static str,
        fields: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value, Error> {
        *self.0 = fields;
        self.deserialize_any(visitor)
    }

    fn deserialize_any<V: Visitor<'de>>(self, _: V) -> Result<V::Value, Error> {
        Err(Error::custom("there are no values here"))
    }

    forward_to_deserialize_any! {
        bool i8 i16 i32 i64 u8 u16 u32 u64 f32 f64 char str string bytes byte_buf option unit unit_struct
        newtype_struct seq tuple tuple_struct map enum identifier ignored_any
    }
}

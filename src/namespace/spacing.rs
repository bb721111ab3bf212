//! Guessing where the later pages of a folder begin. Pure.

/// Names are compared up to this many bytes past the start that all names of a page share.
const SIGNIFICANT_BYTES: usize = 8;

/// How far apart the names of a folder lie.
///
/// Names are read as numbers, whose digits are the letters and figures that tell neighbours apart. That fits counters
/// and hashes, which is how large folders are named. Any other byte is passed over.
#[derive(Debug)]
pub struct Spacing {
    /// In ascending order, and all ASCII.
    digits: Vec<u8>,
    /// How many bytes of a name count.
    width: usize,
    /// About the difference between the first name of a page and the last.
    per_page: u64,
}

fn shared_bytes(one: &str, other: &str) -> usize {
    one.bytes().zip(other.bytes()).take_while(|(one, other)| one == other).count()
}

impl Spacing {
    /// `names` are those of one page, in order.
    pub fn of(names: &[&str]) -> Option<Self> {
        let first = names.first()?;
        let last = names.last()?;
        let mut digits = Vec::new();
        for pair in names.windows(2) {
            let shared = shared_bytes(pair[0], pair[1]);
            digits.extend(pair.iter().filter_map(|name| name.as_bytes().get(shared)));
        }
        digits.retain(u8::is_ascii_alphanumeric);
        digits.sort_unstable();
        digits.dedup();

        let shared = shared_bytes(first, last);
        let width = last.len().min(shared + SIGNIFICANT_BYTES);
        let places = (shared..width).filter(|place| digits.contains(&last.as_bytes()[*place]));
        let value = |name: &str| {
            let digit = |place| name.as_bytes().get(place).map_or(0, |byte| digits.partition_point(|it| it < byte));
            places.clone().fold(0, |value, place| value * digits.len() as i64 + digit(place) as i64)
        };
        // The other half may hold a gap.
        let middle = value(names[names.len() / 2]);
        let halves = [middle - value(first), value(last) - middle];
        let per_page = 2 * halves.into_iter().filter(|half| *half > 0).min().unwrap_or(0);
        (per_page > 0).then_some(Self { digits, width, per_page: per_page.unsigned_abs() })
    }

    /// A name that is probably about `pages` after `name`, and certainly after it. It has a slash only if `name` does.
    pub fn advance(&self, name: &str, pages: u64) -> Option<String> {
        let mut bytes = name.as_bytes()[..name.floor_char_boundary(self.width)].to_vec();
        bytes.resize(self.width, self.digits[0]);
        let base = self.digits.len() as u64;
        let mut carry = self.per_page * pages;
        for byte in bytes.iter_mut().rev() {
            let Ok(digit) = self.digits.binary_search(byte) else { continue };
            carry += digit as u64;
            *byte = self.digits[(carry % base) as usize];
            carry /= base;
        }
        String::from_utf8(bytes).ok().filter(|guess| carry == 0 && guess.as_str() > name)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// How many names lie between the first page of 1,000 and the guess for four pages on.
    fn names_up_to_guess(name: impl FnMut(u32) -> String) -> usize {
        let mut names: Vec<String> = (0..50_000).map(name).collect();
        names.sort();
        let page: Vec<&str> = names[..1000].iter().map(String::as_str).collect();
        let guess = Spacing::of(&page).unwrap().advance(&names[999], 4).unwrap();
        names.partition_point(|name| *name <= guess) - 1000
    }

    #[test]
    fn guesses_fit_the_usual_ways_of_naming_files() {
        let mut random = fastrand::Rng::with_seed(1);
        let counts = [
            names_up_to_guess(|number| format!("{number:08}")),
            names_up_to_guess(|number| format!("ILSVRC2012_val_{:08}.JPEG", 99_500 + number)),
            names_up_to_guess(|number| format!("画像-{}.png", 7 * number + 1_000_000)),
            names_up_to_guess(|number| format!("{number}.jpg")),
            names_up_to_guess(|_| format!("{:032x}", random.u128(..))),
            names_up_to_guess(|_| (0..11).map(|_| random.alphanumeric()).collect()),
        ];
        assert!(counts.iter().all(|count| (3000..5500).contains(count)), "{counts:?}");
    }

    #[test]
    fn there_is_no_guess_without_digits_or_past_the_largest_name() {
        assert!(Spacing::of(&["一", "二"]).is_none());
        assert!(Spacing::of(&["alone"]).is_none());
        assert_eq!(Spacing::of(&["x0", "x1"]).unwrap().advance("x1", 1), None);
    }
}

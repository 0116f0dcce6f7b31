//! The kinds of value that a setting can have.

use serde_json::{Map, Value};

/// Up to here an f64 holds every whole number.
const MAX_EXACT: f64 = 9_007_199_254_740_992.0;

/// What [`Config`](crate::Config) can read a value as.
pub trait Setting: Sized {
    /// What such a value is, in words that follow "must be".
    fn expected() -> String;

    fn read(value: &Value) -> Option<Self>;
}

macro_rules! setting {
    ($kind:ty, $expected:literal, $read:expr) => {
        impl Setting for $kind {
            fn expected() -> String {
                $expected.to_owned()
            }

            fn read(value: &Value) -> Option<Self> {
                $read(value)
            }
        }
    };
}

setting!(bool, "true or false", Value::as_bool);
setting!(f64, "a number", Value::as_f64);
setting!(usize, "a whole number from 0", whole);
setting!(u32, "a whole number from 0 to 4294967295", whole);
setting!(String, "a string", |value: &Value| value.as_str().map(str::to_owned));
setting!(Map<String, Value>, "an object", |value: &Value| value.as_object().cloned());
setting!(Value, "a value", |value: &Value| Some(value.clone()));

/// Python writes `8192.0` for a whole number that came from a division.
fn whole<T: TryFrom<u64>>(value: &Value) -> Option<T> {
    let exact = || value.as_f64().filter(|number| number.fract() == 0.0 && (0.0..=MAX_EXACT).contains(number));
    value.as_u64().or_else(|| Some(exact()? as u64))?.try_into().ok()
}

impl<T: Setting> Setting for Vec<T> {
    fn expected() -> String {
        format!("a list in which each is {}", T::expected())
    }

    fn read(value: &Value) -> Option<Self> {
        value.as_array()?.iter().map(T::read).collect()
    }
}

impl<T: Setting> Setting for [T; 2] {
    fn expected() -> String {
        format!("a list of two in which each is {}", T::expected())
    }

    fn read(value: &Value) -> Option<Self> {
        Vec::<T>::read(value)?.try_into().ok()
    }
}

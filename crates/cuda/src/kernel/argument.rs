//! The types of kernels' parameters. Each knows its name in CUDA C++, so a signature is written from the very values
//! that will be passed to it.

use std::fmt::Debug;
use std::marker::PhantomData;

use verbatim_program::RowSet;

/// A type that has the same layout on the host and in a kernel.
pub trait DeviceType: Copy + Debug {
    /// Its name in a kernel. That of an array is its element's.
    const NAME: &'static str;

    /// The declaration of a struct's field of this type.
    fn declare(field: &str) -> String {
        format!("{} {field}", Self::NAME)
    }
}

macro_rules! device_types {
    ($($type:ty => $name:literal),*) => { $(impl DeviceType for $type { const NAME: &'static str = $name; })* };
}
device_types!(u8 => "u8", u32 => "u32", i32 => "int", u64 => "u64", f32 => "float");

impl<T: DeviceType, const N: usize> DeviceType for [T; N] {
    const NAME: &'static str = T::NAME;

    fn declare(field: &str) -> String {
        T::declare(&format!("{field}[{N}]"))
    }
}

/// One of a pass's scratch buffers, numbered in the order of their making.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct BufferId(pub usize);

/// A piece of device memory, named before it has an address.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Region {
    Weights,
    Scratch(BufferId),
    /// The pool of one page group.
    Pages {
        group: usize,
    },
    Slots,
    /// The tokens that the last step picked.
    PickedTokens,
    /// The row that the last step carried for each pick.
    Carried,
    /// The rows that a tower's passes hand on.
    Sheet,
}

/// A byte of a region.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Location {
    pub region: Region,
    pub offset: usize,
}

/// The location of an array of `T`.
#[derive(Debug, Clone, Copy)]
pub struct Pointer<T> {
    pub location: Location,
    element: PhantomData<T>,
}

pub const PICKED_TOKENS: Pointer<u32> = Pointer::new(Region::PickedTokens, 0);
pub const CARRIED: Pointer<f32> = Pointer::new(Region::Carried, 0);
pub const SHEET: Pointer<f32> = Pointer::new(Region::Sheet, 0);

impl<T> Pointer<T> {
    /// `offset` is in bytes.
    pub const fn new(region: Region, offset: usize) -> Self {
        Self { location: Location { region, offset }, element: PhantomData }
    }

    /// The pointer `count` elements further on.
    pub fn skip(self, count: usize) -> Self {
        Self::new(self.location.region, self.location.offset + count * size_of::<T>())
    }

    pub fn cast<U>(self) -> Pointer<U> {
        Pointer::new(self.location.region, self.location.offset)
    }
}

/// What is passed for one parameter. The executor turns locations into addresses, and refuses a count that is too large.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Argument {
    /// For a `u32` parameter.
    Count(usize),
    U64(u64),
    F32(f32),
    Pointer(Location),
    Null,
}

/// Whether a kernel stores through a pointer.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Access {
    Read,
    Written,
}

/// A value that a kernel can take.
pub trait Parameter {
    /// The parameter's type in a kernel.
    fn device_type(access: Access) -> String;

    fn into_argument(self) -> Argument;
}

macro_rules! scalar_parameter {
    ($(#[$doc:meta])* $type:ty => $name:literal, $convert:expr) => {
        $(#[$doc])*
        impl Parameter for $type {
            fn device_type(_: Access) -> String {
                $name.to_owned()
            }

            fn into_argument(self) -> Argument {
                $convert(self)
            }
        }
    };
}
scalar_parameter!(usize => "u32", Argument::Count);
scalar_parameter!(u64 => "u64", Argument::U64);
scalar_parameter!(f32 => "float", Argument::F32);
scalar_parameter!(
    /// One for the picked rows, and zero for all.
    RowSet => "u32", |rows| Argument::Count(usize::from(rows == RowSet::Picked))
);

impl<T: DeviceType> Parameter for Pointer<T> {
    fn device_type(access: Access) -> String {
        match access {
            Access::Read => format!("const {}*", T::NAME),
            Access::Written => format!("{}*", T::NAME),
        }
    }

    fn into_argument(self) -> Argument {
        Argument::Pointer(self.location)
    }
}

impl<T: DeviceType> Parameter for Option<Pointer<T>> {
    fn device_type(access: Access) -> String {
        Pointer::<T>::device_type(access)
    }

    fn into_argument(self) -> Argument {
        self.map_or(Argument::Null, Pointer::into_argument)
    }
}

//! The four numbers by which a row is known. Each has a type of its own, because using one for another would read or
//! write the wrong row with no other sign.

use std::{
    fmt,
    ops::{Add, Sub},
};

macro_rules! numbers {
    ($($(#[$doc:meta])* $name:ident($integer:ty);)*) => {$(
        $(#[$doc])*
        #[repr(transparent)]
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, bytemuck::Pod, bytemuck::Zeroable)]
        pub struct $name(pub $integer);

        /// The number that comes `count` after this one.
        impl Add<$integer> for $name {
            type Output = Self;

            #[inline(always)]
            fn add(self, count: $integer) -> Self {
                Self(self.0 + count)
            }
        }

        /// How far this number comes after `first`.
        impl Sub for $name {
            type Output = $integer;

            #[inline(always)]
            fn sub(self, first: Self) -> $integer {
                self.0 - first.0
            }
        }

        impl fmt::Display for $name {
            fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
                self.0.fmt(formatter)
            }
        }
    )*};
}

numbers! {
    /// What the user asks for in one table: an id from 0 up to the table's number of rows. Initial values and rounding
    /// draws follow from the key, so they do not depend on where a row is kept.
    Key(u64);
    /// A key's number among the rows of all the tables, group after group. A batch is sorted by row.
    Row(u64);
    /// Where a row lies at home: an index into its group's host memory, or its store. A row's *own place* is its index
    /// among its group's rows. It lies there unless its group swaps, and is known by it even then.
    Place(u64);
    /// Where a row's live copy is, among its group's [`crate::Slots`] on the device.
    Slot(u32);
}

impl Slot {
    /// No slot: a bad id, padding, or a row that is not cached.
    pub const NONE: Self = Self(crate::records::NONE);

    /// The slot of a device table's row. Such a row never moves, so its slot has the number of its place.
    pub fn fixed(place: Place) -> Self {
        Self(place.0 as u32)
    }
}

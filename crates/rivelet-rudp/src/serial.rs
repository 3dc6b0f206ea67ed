//! Numbers that wrap round (RFC 1982).

macro_rules! serial {
    ($(#[$doc:meta])* $name:ident($unsigned:ty, $signed:ty)) => {
        $(#[$doc])*
        ///
        /// It has no `Ord` or `PartialOrd`, because its order is not transitive, and at exactly half
        /// the range each of two values is before the other.
        ///
        /// ```compile_fail
        #[doc = concat!("use rivelet_rudp::", stringify!($name), " as Serial;")]
        /// let _ = Serial::new(1) < Serial::new(2);
        /// ```
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
        pub struct $name($unsigned);

        impl $name {
            /// From its value on the wire.
            pub const fn new(value: $unsigned) -> Self {
                Self(value)
            }

            /// Its value on the wire.
            pub const fn get(self) -> $unsigned {
                self.0
            }

            /// The one after it.
            #[must_use]
            pub const fn next(self) -> Self {
                Self(self.0.wrapping_add(1))
            }

            /// How far it is after `other`, by the shorter way round.
            pub const fn diff(self, other: Self) -> $signed {
                self.0.wrapping_sub(other.0) as $signed
            }

            /// Whether [`Self::diff`] is negative.
            pub const fn is_before(self, other: Self) -> bool {
                self.diff(other) < 0
            }

            /// Whether [`Self::diff`] is positive.
            pub const fn is_after(self, other: Self) -> bool {
                self.diff(other) > 0
            }
        }
    };
}

serial! {
    /// A 16-bit packet sequence number.
    Seq(u16, i16)
}

serial! {
    /// A 32-bit message id.
    MessageId(u32, i32)
}

/// A connection counts packets in 64 bits, from a start that leaves room to look back.
pub(crate) fn first_number(wire: u32) -> u64 {
    1 << 32 | u64::from(wire)
}

/// The 64-bit number nearest to `expected` whose low half is `wire`.
pub(crate) fn expand(wire: u32, expected: u64) -> u64 {
    expected.wrapping_add_signed((wire.wrapping_sub(expected as u32) as i32).into())
}

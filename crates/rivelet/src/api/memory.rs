//! The kinds of memory that can be lent and transferred, and given back as they came.

use bytes::Bytes;
use rivelet_core::{Buffer, Frozen, Piece};

use rivelet_proto::segments::{Segments, TransferMemory};

/// Memory that peers can read: a [`Piece`], a [`Frozen`], a `Vec` of either, a `Vec<u8>`, a
/// [`Bytes`] or a [`Buffer`]. A peer sees a list as one run of bytes.
pub trait Memory: sealed::Readable + Send + Unpin + 'static {}

/// Memory that peers can write: a [`Piece`], a `Vec` of them or a `Vec<u8>`.
pub trait MemoryMut: Memory + sealed::Writable {}

impl<M: sealed::Readable + Send + Unpin + 'static> Memory for M {}
impl<M: Memory + sealed::Writable> MemoryMut for M {}

/// Gets memory back in its original type, unless something else still has a view of it.
pub(super) type Restore<M> = fn(TransferMemory) -> Option<M>;

pub(super) fn hold<M: Memory>(memory: M) -> (TransferMemory, Restore<M>) {
    let restore = |held| match held {
        TransferMemory::ReadOnly(segments) => M::from_views(segments.into_pieces()),
        TransferMemory::Writable(_) => None,
    };
    (
        TransferMemory::ReadOnly(Segments::new(memory.into_views())),
        restore,
    )
}

pub(super) fn hold_mut<M: MemoryMut>(memory: M) -> (TransferMemory, Restore<M>) {
    let restore = |held| match held {
        TransferMemory::Writable(segments) => M::from_pieces(
            segments
                .into_pieces()
                .into_iter()
                .map(|view| view.seal().ok())
                .collect::<Option<_>>()?,
        ),
        TransferMemory::ReadOnly(_) => None,
    };
    (
        TransferMemory::Writable(Segments::new(
            memory
                .into_pieces()
                .into_iter()
                .map(Piece::expose)
                .collect(),
        )),
        restore,
    )
}

mod sealed {
    use super::{Buffer, Bytes, Frozen, Piece};

    pub trait Readable: Sized {
        fn into_views(self) -> Vec<Frozen>;
        fn from_views(views: Vec<Frozen>) -> Option<Self>;
    }

    pub trait Writable: Sized {
        fn into_pieces(self) -> Vec<Piece>;
        fn from_pieces(pieces: Vec<Piece>) -> Option<Self>;
    }

    impl Writable for Vec<Piece> {
        fn into_pieces(self) -> Vec<Piece> {
            self
        }

        fn from_pieces(pieces: Vec<Piece>) -> Option<Self> {
            Some(pieces)
        }
    }

    impl Writable for Piece {
        fn into_pieces(self) -> Vec<Piece> {
            vec![self]
        }

        fn from_pieces(mut pieces: Vec<Piece>) -> Option<Self> {
            pieces.pop()
        }
    }

    impl Writable for Vec<u8> {
        fn into_pieces(self) -> Vec<Piece> {
            vec![self.into()]
        }

        fn from_pieces(mut pieces: Vec<Piece>) -> Option<Self> {
            pieces.pop()?.into_owner().ok()
        }
    }

    impl<M: Writable> Readable for M {
        fn into_views(self) -> Vec<Frozen> {
            self.into_pieces().into_iter().map(Piece::freeze).collect()
        }

        fn from_views(views: Vec<Frozen>) -> Option<Self> {
            Self::from_pieces(
                views
                    .into_iter()
                    .map(|view| view.thaw().ok())
                    .collect::<Option<_>>()?,
            )
        }
    }

    impl Readable for Vec<Frozen> {
        fn into_views(self) -> Vec<Frozen> {
            self
        }

        fn from_views(views: Vec<Frozen>) -> Option<Self> {
            Some(views)
        }
    }

    macro_rules! one_view {
        ($($type:ty => $restore:expr;)*) => {$(
            impl Readable for $type {
                fn into_views(self) -> Vec<Frozen> {
                    vec![self.into()]
                }

                fn from_views(mut views: Vec<Frozen>) -> Option<Self> {
                    views.pop().and_then($restore)
                }
            }
        )*};
    }

    one_view! {
        Frozen => Some;
        Buffer => |view| view.try_into().ok();
        Bytes => |view| Buffer::try_from(view).ok().map(Bytes::from);
    }
}

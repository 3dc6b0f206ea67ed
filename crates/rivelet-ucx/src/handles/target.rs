//! Buffers that an operation fills and gives back.

use std::mem;

use rivelet_core::{Exposed, Piece};

/// A buffer to receive into: a `Vec<u8>`, a [`Piece`], or a `Vec<Piece>` that is filled in order.
/// Its length, not its capacity, is the room that it has. An operation that fails drops it.
pub trait Target: Pieces + Send + 'static {}

impl<T: Pieces + Send + 'static> Target for T {}

/// It cannot be named outside the crate, which seals [`Target`].
pub trait Pieces {
    #[doc(hidden)]
    fn into_pieces(self) -> Vec<Piece>;
    /// Takes back exactly what `into_pieces` gave.
    #[doc(hidden)]
    fn from_pieces(pieces: Vec<Piece>) -> Self;
}

impl Pieces for Vec<Piece> {
    fn into_pieces(self) -> Vec<Piece> {
        self
    }

    fn from_pieces(pieces: Vec<Piece>) -> Self {
        pieces
    }
}

impl Pieces for Piece {
    fn into_pieces(self) -> Vec<Piece> {
        vec![self]
    }

    fn from_pieces(mut pieces: Vec<Piece>) -> Self {
        pieces.remove(0)
    }
}

impl Pieces for Vec<u8> {
    fn into_pieces(self) -> Vec<Piece> {
        vec![self.into()]
    }

    fn from_pieces(pieces: Vec<Piece>) -> Self {
        Piece::from_pieces(pieces)
            .into_owner()
            .expect("the piece is the whole of a `Vec`")
    }
}

/// Exposes a target for the worker to fill. Returns the worker's views, and a function that rebuilds
/// the target once the worker has dropped them.
pub(super) fn lend<B: Target>(target: B) -> (Vec<Exposed>, impl FnMut() -> B + Send) {
    let mut views = Vec::from_iter(target.into_pieces().into_iter().map(Piece::expose));
    let lent = views.clone();
    let seal = |view: Exposed| {
        view.seal()
            .expect("a request that succeeds drops its views")
    };
    (lent, move || {
        B::from_pieces(mem::take(&mut views).into_iter().map(seal).collect())
    })
}

/// A buffer that has been received into.
#[derive(Debug)]
pub struct Received<B> {
    pub(super) buffer: B,
    pub(super) size: usize,
    pub(super) tag: Option<u64>,
}

impl<B> Received<B> {
    /// How many bytes came. They are at the start of the buffer.
    pub fn size(&self) -> usize {
        self.size
    }

    /// The sender's tag, if this was a tagged message.
    pub fn tag(&self) -> Option<u64> {
        self.tag
    }

    /// The whole buffer, to use again.
    pub fn into_buffer(self) -> B {
        self.buffer
    }
}

impl Received<Vec<u8>> {
    /// The buffer, cut to the bytes that came.
    pub fn into_bytes(mut self) -> Vec<u8> {
        self.buffer.truncate(self.size);
        self.buffer
    }
}

//! The links of an open connection.

use std::os::fd::AsFd;
use std::sync::Arc;

use rivelet_core::drive::Arm;
use rivelet_proto::Error;
use rivelet_proto::link_io::FrameParts;
use rivelet_proto::session::Session;

use super::rails::Rails;
use super::set::LinkSet;
use super::{Effort, Independence, LinkStats};

pub(crate) enum Links {
    /// Those of its handshake, for good. Nothing is kept to be sent again.
    Fixed(LinkSet),
    Rails(Box<Rails>),
}

macro_rules! on_either {
    ($($(#[$doc:meta])* fn $name:ident($this:ident: $self:ty $(, $argument:ident: $type:ty)*) $(-> $output:ty)?;)*) => {$(
        $(#[$doc])*
        #[inline(always)]
        pub(crate) fn $name($this: $self $(, $argument: $type)*) $(-> $output)? {
            match $this {
                Self::Fixed(links) => links.$name($($argument),*),
                Self::Rails(rails) => rails.$name($($argument),*),
            }
        }
    )*};
}

/// A *carrier* is a link that carries the session.
impl Links {
    on_either! {
        fn independence(self: &Self) -> Independence;
        fn stats(self: &Self) -> LinkStats;
        /// Whether the session may send a frame.
        fn has_room(self: &Self) -> bool;
        /// Whether any link waits for room, which only the engine can do.
        fn is_blocked(self: &Self) -> bool;
        fn is_flushed(self: &Self) -> bool;
        /// Whether polling a carrier costs a system call.
        fn is_on_socket(self: &Self) -> bool;
        /// Whether the last poll of a socket that is a carrier left nothing unread.
        fn is_drained(self: &Self) -> bool;
        /// The socket, if waiting for that alone is enough.
        fn only_socket(self: &Self) -> Option<Arc<dyn AsFd + Send + Sync>>;
        fn shrink(self: &mut Self);
        /// Makes the next poll look at the sockets.
        fn mark_sockets_due(self: &mut Self);
        /// The poller has reported the link in `slot`. Returns whether the connection must be polled for
        /// that, which a fabric that `is_polled` anyway need not.
        fn handle_ready(self: &mut Self, slot: usize, is_polled: bool) -> bool;
        /// Gives the session what has arrived, and returns whether the links had any work.
        fn receive(self: &mut Self, session: &mut Session, effort: Effort) -> bool;
        /// The same, for the carriers alone.
        fn poll_carrier(self: &mut Self, session: &mut Session, effort: Effort) -> bool;
        /// Sends a frame that the session has let pass its queue.
        fn send_parts(self: &mut Self, session: &mut Session, parts: FrameParts<'_>);
        /// Sends some of the session's frames, while there is room and `wanted` holds. Returns whether
        /// there were any.
        fn transmit(self: &mut Self, session: &mut Session, wanted: impl Fn(&Session) -> bool) -> bool;
        /// The next poll acts on a failure.
        fn arm_for(self: &mut Self, session: &mut Session) -> Arm;
        fn disarm(self: &mut Self);
        /// Has the poller leave out the carriers, which callers poll for themselves. Returns false if
        /// a socket needs a look first.
        fn mute_carrier(self: &mut Self) -> bool;
        /// A fabric is left out until it is armed.
        fn unmute_carrier(self: &mut Self) -> Result<(), Error>;
    }

    #[inline]
    pub(crate) fn rails(&mut self) -> Option<&mut Rails> {
        match self {
            Self::Fixed(_) => None,
            Self::Rails(rails) => Some(rails),
        }
    }
}

//! What a requester makes of a message that it has received.

use rivelet_rpcrdma::{Chunks, View, check_reply, screen_reply};

use crate::rpc::CALL;
use crate::xdr::word_at;
use crate::{Error, ErrorKind};

/// A server may send calls of its own, whose XIDs have nothing to do with ours (RFC 8167 §2.4.1).
fn is_call(rpc: &[u8]) -> bool {
    word_at(rpc, 4) == Some(CALL)
}

/// The XID of a bare RPC message, unless it must be dropped.
pub(crate) fn xid_of(rpc: &[u8]) -> Option<u32> {
    word_at(rpc, 0).filter(|_| !is_call(rpc))
}

/// Decodes a message that has a transport header, unless it must be dropped.
pub(crate) fn screen(message: &[u8]) -> Option<View<'_>> {
    screen_reply(message).filter(|reply| !is_call(reply.payload()))
}

/// An error fails the call for good.
pub(crate) fn check(reply: &View<'_>, offered: &Chunks) -> Result<(), Error> {
    match reply.error() {
        Some(error) => Err(Error::new(
            ErrorKind::Rejected,
            format_args!("{error}; the call may be over its limit, or the reply over `max_reply`"),
        )),
        None => check_reply(reply, offered).map_err(Error::protocol),
    }
}

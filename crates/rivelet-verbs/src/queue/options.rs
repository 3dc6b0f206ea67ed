use std::time::Duration;

use super::SharedQueueId;
use crate::Mtu;

/// How to make a queue pair. [`CompletionQueue::create_pair`](super::CompletionQueue::create_pair)
/// refuses a value that is out of range for the device.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct PairOptions {
    pub(super) queue_key: Option<u32>,
    pub(super) port: u8,
    pub(super) send_depth: u32,
    pub(super) receive_depth: u32,
    pub(super) shared_queue: Option<SharedQueueId>,
    pub(super) max_scatter: u32,
    pub(super) max_inline: u32,
    pub(super) max_grants: u32,
    pub(super) gid_index: Option<u32>,
    pub(super) partition_key: Option<u16>,
    pub(super) max_mtu: Option<Mtu>,
    pub(super) service_level: u8,
    pub(super) traffic_class: u8,
    pub(super) ack_timeout: Duration,
    pub(super) retries: u8,
    pub(super) not_ready_retries: u8,
}

macro_rules! setters {
    ($($(#[$doc:meta])* $name:ident($type:ty);)*) => {$(
        $(#[$doc])*
        pub fn $name(mut self, value: $type) -> Self {
            self.$name = value.into();
            self
        }
    )*};
}

impl PairOptions {
    /// A reliable connection.
    pub fn reliable() -> Self {
        Self {
            queue_key: None,
            port: 1,
            send_depth: 128,
            receive_depth: 128,
            shared_queue: None,
            max_scatter: 1,
            max_inline: 220,
            max_grants: 64,
            gid_index: None,
            partition_key: None,
            max_mtu: None,
            service_level: 0,
            traffic_class: 0,
            ack_timeout: Duration::from_millis(250),
            retries: 7,
            not_ready_retries: 6,
        }
    }

    /// Unreliable datagrams, from senders that name `queue_key`. It needs no connecting.
    pub fn datagram(queue_key: u32) -> Self {
        Self {
            queue_key: Some(queue_key),
            ..Self::reliable()
        }
    }

    setters! {
        /// The device's port: 1 by default.
        port(u8);
        /// The most unfinished work, with one for each grant that is being made or revoked: 128 by default.
        send_depth(u32);
        /// The most posted receives: 128 by default.
        receive_depth(u32);
        /// Takes its receives from a shared queue, and has none of its own.
        shared_queue(SharedQueueId);
        /// The most buffers in one request: 1 by default.
        max_scatter(u32);
        /// The most bytes to carry inline: 220 by default. A device may give fewer, or more.
        max_inline(u32);
        /// The most grants at once: 64 by default.
        max_grants(u32);
        /// The local GID. By default the best that the peer can match is chosen.
        gid_index(u32);
        /// The InfiniBand partition. By default it is the first of which the port is a full member.
        partition_key(u16);
        /// Lowers the MTU, for a path whose switches carry less than its ends.
        max_mtu(Mtu);
        /// The service level, from 0 to 15.
        service_level(u8);
        /// The traffic class, which on RoCE v2 holds the DSCP and ECN bits.
        traffic_class(u8);
        /// How long to wait before a retry, rounded up to 4.096 µs times a power of two: 268 ms by default.
        ack_timeout(Duration);
        /// How often to retry a packet that is not acknowledged, from 0 to 7: 7 by default.
        retries(u8);
        /// How often to retry, 10 ms apart, when the peer has no receive posted: 6 by default. 7 is for ever.
        not_ready_retries(u8);
    }

    /// The exponent that stands for the timeout. 0 would mean for ever.
    pub(super) fn ack_timeout_code(&self) -> u8 {
        (1..31)
            .find(|code| 4096 << code >= self.ack_timeout.as_nanos())
            .unwrap_or(31)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn timeout_rounds_up_and_is_never_for_ever() {
        let code = |timeout| {
            PairOptions::reliable()
                .ack_timeout(timeout)
                .ack_timeout_code()
        };
        assert_eq!(
            [
                Duration::ZERO,
                Duration::from_millis(67),
                Duration::from_millis(250),
                Duration::MAX
            ]
            .map(code),
            [1, 14, 16, 31]
        );
    }
}

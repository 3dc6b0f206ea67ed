use std::time::Duration;

/// What one connection has carried, or all of an endpoint's. No count ever falls.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Traffic {
    /// Messages that were accepted for sending.
    pub messages_sent: u64,
    /// The bytes of their headers and payloads.
    pub bytes_sent: u64,
    /// Messages that the application has received.
    pub messages_received: u64,
    /// The bytes of their headers and payloads.
    pub bytes_received: u64,
    /// The bytes of this side's pushes and the peer's pulls, as each piece begins to move.
    pub transfer_bytes_sent: u64,
    /// The bytes of this side's pulls and the peer's pushes, as each piece begins to move.
    pub transfer_bytes_received: u64,
    /// The time from each send that found no credit until there was some again.
    pub stalled: Duration,
    /// The bytes that were sent again after a failover, or by a link that does so itself and not in the
    /// kernel or a device.
    pub resent_bytes: u64,
    /// On RDMA, the bytes that were copied through the link's own buffers, either way. Bulk that the
    /// device moved in place is not among them.
    pub copied_bytes: u64,
    /// This side's pulls and pushes that failed, ran out of time, or were cancelled or dropped while under way.
    pub failed_transfers: u64,
    /// How often a rail that carried traffic was lost, and another took that over.
    pub failovers: u64,
}

impl Traffic {
    #[doc(hidden)]
    pub fn accumulate(&mut self, other: Self) {
        self.messages_sent += other.messages_sent;
        self.bytes_sent += other.bytes_sent;
        self.messages_received += other.messages_received;
        self.bytes_received += other.bytes_received;
        self.transfer_bytes_sent += other.transfer_bytes_sent;
        self.transfer_bytes_received += other.transfer_bytes_received;
        self.stalled += other.stalled;
        self.resent_bytes += other.resent_bytes;
        self.copied_bytes += other.copied_bytes;
        self.failed_transfers += other.failed_transfers;
        self.failovers += other.failovers;
    }
}

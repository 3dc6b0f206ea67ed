/// Why a lease ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum LeaseEnd {
    /// The one peer that it was lent to released it.
    Released,
    /// Its lifetime ran out.
    Expired,
    /// Its owner dropped or reclaimed it, or shut the endpoint down.
    Withdrawn,
    /// The one peer that it was lent to has had no connection for the endpoint's `borrower_timeout`.
    BorrowerLost,
}

//! Pairs of self-driving workers, on shared memory and on TCP over loopback.

mod completion;
mod dropping;
mod edges;
mod endpoints;
mod exchanges;
mod failures;
mod messages;
mod remote;
mod streams;
mod support;
mod tagged;
mod velo;
mod workers;

//! Tests on the real device that `RIVELET_TEST_DEVICE` names. Those in `only_in_lab` make and break
//! devices, so `cargo xtask` leaves them out on a real card.

mod devices;
mod drops;
mod faults;
mod fixture;
mod fork;
mod lacks;
mod manager;
mod peers;
mod transfers;

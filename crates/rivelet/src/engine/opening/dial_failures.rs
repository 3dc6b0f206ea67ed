//! What to tell the caller when every address of a target has failed.

use std::net::SocketAddr;

use rivelet_proto::{Error, ErrorKind};

/// What a failure shows of the listener that was wanted, from the least telling to the most.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Evidence {
    /// Nothing listens at the address.
    PortClosed,
    /// Something that is not rivelet does.
    Foreign,
    /// Another incarnation does. That means a restart only if no address shows more.
    OtherIncarnation,
    /// The listener may be there, out of reach.
    Silence,
    /// The listener may be what answered.
    Answer,
}

fn evidence(error: &Error) -> Evidence {
    match error.kind() {
        _ if error.is_port_closed() => Evidence::PortClosed,
        ErrorKind::Protocol => Evidence::Foreign,
        ErrorKind::Restarted => Evidence::OtherIncarnation,
        ErrorKind::Unreachable | ErrorKind::TimedOut => Evidence::Silence,
        _ => Evidence::Answer,
    }
}

/// Each failure, with its address unless it was a lookup's.
#[derive(Default)]
pub(super) struct DialFailures(Vec<(Option<SocketAddr>, Error)>);

impl DialFailures {
    pub(super) fn add(&mut self, address: Option<SocketAddr>, error: Error) {
        self.0.push((address, error));
    }

    /// The first of the most telling failures, and what else was heard.
    pub(super) fn conclusion(&self) -> Error {
        let Some((_, main)) = self.0.iter().rev().max_by_key(|it| evidence(&it.1)) else {
            return Error::new(ErrorKind::Unreachable, "it has no address");
        };
        let mut conclusion = main.clone();
        for (address, error) in &self.0 {
            let (Some(address), true) = (address, evidence(error) != evidence(main)) else {
                continue;
            };
            conclusion = match evidence(error) {
                Evidence::OtherIncarnation => {
                    conclusion.and(format_args!("another endpoint answers at {address}"))
                }
                Evidence::Foreign | Evidence::Silence => {
                    conclusion.and(format_args!("at {address}: {error}"))
                }
                Evidence::PortClosed | Evidence::Answer => continue,
            };
        }
        conclusion
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn conclude(errors: &[&Error]) -> Error {
        let mut failures = DialFailures::default();
        for (port, &error) in (1..).zip(errors) {
            failures.add(Some(([192, 0, 2, 1], port).into()), error.clone());
        }
        failures.conclusion()
    }

    #[test]
    fn restart_is_concluded_only_if_no_address_can_lead_to_the_old_listener() {
        let restarted = Error::new(ErrorKind::Restarted, "it has restarted");
        let closed = Error::port_closed();
        assert_eq!(
            conclude(&[&closed, &restarted]).kind(),
            ErrorKind::Restarted
        );
        for kind in [
            ErrorKind::TimedOut,
            ErrorKind::Unreachable,
            ErrorKind::Limit,
        ] {
            let error = conclude(&[&restarted, &closed, &Error::new(kind, "no luck")]);
            assert_eq!(error.kind(), kind);
            assert_eq!(
                error.to_string(),
                "no luck; another endpoint answers at 192.0.2.1:1"
            );
        }
    }
}

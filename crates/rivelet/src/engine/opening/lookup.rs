//! Looking names up, which can block for seconds, so that neither an executor nor the background
//! thread may do it.

use rivelet_blob::DialPoint;
use rivelet_core::drive::after_unlock;
use rivelet_proto::Error;

use super::OpeningEvent;
use super::dials::{Destination, DialId};
use crate::engine::offload::{Completion, Reporter};
use crate::link::os::resolve;

/// Looks up `points`, which have one name and one port, on a thread of their own.
pub(super) fn start(dial: DialId, points: Vec<DialPoint>, reporter: Reporter) {
    let name = points[0].host().to_owned();
    let report = move |found| {
        reporter.report(Completion::Opening(OpeningEvent::Lookup {
            dial,
            name,
            found,
        }));
    };
    after_unlock(move || {
        let thread = std::thread::Builder::new().name("rivelet-resolve".to_owned());
        let report_there = report.clone();
        if let Err(error) = thread.spawn(move || report_there(destinations(&points))) {
            report(Err(Error::io("start a thread to look the name up", error)));
        }
    });
}

fn destinations(points: &[DialPoint]) -> Result<Vec<Destination>, Error> {
    let (addresses, mut found) = (resolve(&points[0])?, Vec::new());
    for point in points {
        found.extend(addresses.iter().map(|&address| (point.protocol(), address)));
    }
    Ok(found)
}

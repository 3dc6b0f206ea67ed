//! Alone in its process, because `tracing` remembers for all threads whether anyone listens.

use std::io::{Read, pipe};
use std::sync::Mutex;

use rivelet_ucx::Context;

#[test]
fn log_goes_to_tracing() {
    let (mut reader, writer) = pipe().unwrap();
    let subscriber = tracing_subscriber::fmt()
        .with_ansi(false)
        .with_writer(Mutex::new(writer))
        .finish();
    tracing::subscriber::with_default(subscriber, || {
        Context::builder()
            .transports("posix,unheard_of")
            .build()
            .unwrap()
    });
    let mut log = String::new();
    reader.read_to_string(&mut log).unwrap();
    assert!(
        log.contains("WARN ucx: ") && log.contains("unheard_of"),
        "{log}"
    );
}

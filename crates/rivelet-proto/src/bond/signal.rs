//! The frames that are about one rail, and are never sent again.

use bytes::{Buf, BufMut};

use super::RailId;
use crate::error::{Error, Reason};
use crate::frame::{get_reason, put_reason};

const ACK: u8 = 2;
const PROBE: u8 = 3;
const DROP: u8 = 4;

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Signal {
    /// So many of this rail's numbered frames are whole, and this was the last probe on it.
    Ack { frames: u64, probe: u32 },
    /// Asks for an `Ack` now, and for more until every earlier frame is whole.
    Probe(u32),
    /// The sender has given that rail up. With no text, it was merely not needed.
    Drop { rail: RailId, cause: Reason },
}

impl Signal {
    /// Replaces the contents of `frame`.
    pub(crate) fn write(&self, frame: &mut Vec<u8>) {
        frame.clear();
        match *self {
            Self::Ack { frames, probe } => {
                frame.put_u8(ACK);
                frame.put_u64_le(frames);
                frame.put_u32_le(probe);
            }
            Self::Probe(number) => {
                frame.put_u8(PROBE);
                frame.put_u32_le(number);
            }
            Self::Drop { rail, ref cause } => {
                frame.put_u8(DROP);
                frame.put_u32_le(rail.0);
                put_reason(frame, cause);
            }
        }
    }

    pub(crate) fn parse(mut frame: &[u8]) -> Result<Self, Error> {
        let signal = Self::read(&mut frame).filter(|_| frame.is_empty());
        signal.ok_or_else(|| Error::violation("it sent a frame that cannot be read"))
    }

    fn read(input: &mut &[u8]) -> Option<Self> {
        Some(match input.try_get_u8().ok()? {
            ACK => Self::Ack {
                frames: input.try_get_u64_le().ok()?,
                probe: input.try_get_u32_le().ok()?,
            },
            PROBE => Self::Probe(input.try_get_u32_le().ok()?),
            DROP => Self::Drop {
                rail: RailId(input.try_get_u32_le().ok()?),
                cause: get_reason(input)?,
            },
            _ => return None,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn signals_have_the_bytes_of_the_manual() {
        let (rail, cause) = (RailId(3), Reason::new(0, "cut"));
        let cases: [(Signal, &[u8]); 3] = [
            (
                Signal::Ack {
                    frames: 258,
                    probe: 7,
                },
                b"\x02\x02\x01\0\0\0\0\0\0\x07\0\0\0",
            ),
            (Signal::Probe(7), b"\x03\x07\0\0\0"),
            (
                Signal::Drop { rail, cause },
                b"\x04\x03\0\0\0\0\0\0\0\x03\0cut",
            ),
        ];
        for (signal, bytes) in cases {
            let mut frame = Vec::new();
            signal.write(&mut frame);
            assert_eq!(frame, bytes);
            assert_eq!(Signal::parse(bytes).unwrap(), signal);
            assert!(Signal::parse(&bytes[..bytes.len() - 1]).is_err());
        }
    }
}

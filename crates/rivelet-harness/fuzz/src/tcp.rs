//! The TCP link's reader must find in a stream, however that is torn, what a plain reading finds.

use std::io::Write;

use arbitrary::{Result, Unstructured};
use rivelet::__testing::{ReadError, Reader};
use rivelet_core::{Exposed, Piece, Region};
use rivelet_proto::link_io::{BodyId, Inbound, MAX_BODY, MAX_FRAME, OfferedBody, Placement};
use socket2::{Domain, Socket, Type};

use crate::lies;

const PREAMBLE: &[u8; 8] = b"RIVELET\n";
const PREFIX: usize = 8;

/// Each frame, with its body once that is whole.
type Frames = Vec<(Vec<u8>, Option<Vec<u8>>)>;

#[derive(Default)]
struct Collector {
    frames: Frames,
    records: Vec<u8>,
    landing: Vec<Exposed>,
}

impl Inbound for Collector {
    fn frame(&mut self, frame: &[u8], body: Option<OfferedBody>) -> bool {
        self.frames.push((frame.to_vec(), None));
        if let Some(OfferedBody { len, .. }) = body {
            let pieces = Region::zeroed(len).split(len.div_ceil(3));
            self.landing = pieces.into_iter().map(Piece::expose).collect();
        }
        frame.len() % 4 != 1
    }

    fn records(&mut self, bytes: &[u8]) -> std::result::Result<bool, rivelet::Error> {
        self.records.extend(bytes);
        Ok(bytes.len() % 4 != 1)
    }

    fn next_placement(&mut self) -> Option<Placement> {
        let views = self.landing.iter().map(|view| view.slice(..)).collect();
        Some(Placement {
            body: 0,
            target: Some((BodyId(0), views)),
            whole_len: 0,
            is_lent: false,
        })
    }

    fn completed(&mut self, _: BodyId) {
        let pieces = Vec::from_iter(self.landing.drain(..).map(|view| view.seal().unwrap()));
        let body = Vec::from_iter(pieces.iter().map(|piece| piece.bytes().unwrap())).concat();
        self.frames.last_mut().unwrap().1 = Some(body);
    }
}

/// Returns whether the stream is sound as far as it goes.
fn read_plainly(
    stream: &[u8],
    Collector {
        frames, records, ..
    }: &mut Collector,
) -> bool {
    let Some(mut rest) = stream.strip_prefix(PREAMBLE) else {
        return PREAMBLE.starts_with(stream);
    };
    while let Some(prefix) = rest.split_off(..PREFIX) {
        let [frame_len, body_len] =
            [0, 1].map(|word| u32::from_le_bytes(prefix.as_chunks().0[word]) as usize);
        if frame_len > MAX_FRAME || body_len > MAX_BODY {
            return false;
        }
        if frame_len == 0 && body_len > 0 {
            records.extend(rest.split_off(..body_len.min(rest.len())).unwrap());
            continue;
        }
        let Some(frame) = rest.split_off(..frame_len) else {
            break;
        };
        let body = rest.split_off(..body_len);
        frames.push((frame.to_vec(), body.filter(|_| body_len > 0).map(Vec::from)));
        if body.is_none() {
            break;
        }
    }
    true
}

pub(crate) fn run(input: &mut Unstructured<'_>) -> Result<()> {
    let mut stream = PREAMBLE.to_vec();
    for _ in 0..input.int_in_range(0..=6)? {
        let lens = [lies::number(input)? % 8200, lies::number(input)? % 20_000];
        stream.extend(lens.iter().flat_map(|&len| (len as u32).to_le_bytes()));
        stream.extend((0..lens[0] + lens[1]).map(|at| (at ^ at >> 8) as u8));
    }
    if input.arbitrary()? {
        lies::damage(&mut stream, usize::MAX, input)?;
    }

    let (mut near, far) = Socket::pair(Domain::UNIX, Type::STREAM.nonblocking(), None).unwrap();
    let (mut reader, mut found, mut is_sound) = (Reader::default(), Collector::default(), true);
    let mut unsent = &stream[..];
    while is_sound && !unsent.is_empty() {
        let len = match lies::number(input)? as usize {
            0 => 30_000,
            len => len.min(30_000),
        };
        let part = unsent.split_off(..len.min(unsent.len())).unwrap();
        near.write_all(part).unwrap();
        is_sound = loop {
            match reader.read(&far, &mut found) {
                Ok(true) => {}
                Err(ReadError::Socket(error)) => panic!("{error}"),
                outcome => break outcome.is_ok(),
            }
        };
    }
    let mut expected = Collector::default();
    assert_eq!(is_sound, read_plainly(&stream, &mut expected));
    assert!(found.frames == expected.frames && found.records == expected.records);
    Ok(())
}

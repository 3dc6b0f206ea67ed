//! A peer on a bare queue pair, which follows no rules.

use std::collections::VecDeque;

use rivelet_oncrpc::{Requester, Responder};
use rivelet_rpcrdma::Segment;
use rivelet_verbs::{
    Access, Completion, CompletionQueue, Device, Domain, Fault, Kind, Listener, Memory, OpenRegion,
    PairId, PairOptions, RemoteAddress, RemoteKey, Route, Work,
};

use crate::place;
use crate::shared::PATIENCE;
use crate::shared::bad_messages::Wire;

pub(crate) struct Raw {
    queue: CompletionQueue,
    id: PairId,
    arrived: VecDeque<Vec<u8>>,
    reposts: bool,
}

fn remote(segment: Segment) -> RemoteAddress {
    RemoteAddress {
        key: RemoteKey(segment.handle),
        address: segment.offset,
    }
}

impl Raw {
    fn new(device: &Device) -> Self {
        let domain = Domain::new(device).unwrap();
        let mut queue = CompletionQueue::new(&domain, 256).unwrap();
        let id = queue.create_pair(PairOptions::reliable()).unwrap();
        for buffer in domain.register(vec![0; 8 << 10]).unwrap().split(1 << 10) {
            queue.pair(id).unwrap().post_receive(buffer, 0).unwrap();
        }
        Self {
            queue,
            id,
            arrived: VecDeque::new(),
            reposts: true,
        }
    }

    /// It sends no private data, so both thresholds are 1,024 bytes.
    pub(crate) fn client(of: &Responder) -> Self {
        let route = Route::resolve(of.local_addr(), PATIENCE).unwrap();
        let mut raw = Self::new(&route.device().unwrap());
        raw.queue
            .pair(raw.id)
            .unwrap()
            .dial(route, &[], PATIENCE)
            .unwrap();
        raw
    }

    pub(crate) fn server(
        set: impl Fn(rivelet_oncrpc::Builder) -> rivelet_oncrpc::Builder,
    ) -> (Self, Requester) {
        let mut listener = Listener::bind(place().1.parse().unwrap()).unwrap();
        let connecting = set(place().0).connect(listener.local_addr()).unwrap();
        let request = listener.next_request(PATIENCE).unwrap().unwrap();
        let mut raw = Self::new(&request.device().unwrap());
        raw.queue
            .pair(raw.id)
            .unwrap()
            .accept(request, &[])
            .unwrap();
        (raw, connecting.wait().unwrap())
    }

    /// From now on it posts no receive again.
    pub(crate) fn stop_receiving(&mut self) {
        self.reposts = false;
    }

    /// The next completion. One of a message leaves that for `recv`.
    fn step(&mut self) -> Completion {
        let mut done = self.queue.wait(PATIENCE).expect("nothing completed");
        if (done.kind, done.result) == (Kind::Receive, Ok(())) {
            let buffer = done.buffers.pop().unwrap();
            self.arrived
                .push_back(buffer.bytes().unwrap()[..done.len].to_vec());
            if self.reposts {
                let _ = self.queue.pair(self.id).unwrap().post_receive(buffer, 0);
            }
        }
        done
    }

    pub(crate) fn until(&mut self, kind: Kind) -> Completion {
        std::iter::repeat_with(|| self.step())
            .find(|done| done.kind == kind)
            .unwrap()
    }

    fn run(
        &mut self,
        kind: Kind,
        bytes: Vec<u8>,
        work: impl FnOnce(rivelet_verbs::Registered) -> Work<'static>,
    ) -> Result<Vec<u8>, Fault> {
        let len = bytes.len();
        let mut memory = self
            .queue
            .domain()
            .register([bytes, vec![0]].concat())
            .unwrap();
        memory.set_len(len);
        self.queue
            .pair(self.id)
            .unwrap()
            .post(work(memory))
            .unwrap();
        let done = self.until(kind);
        done.result
            .map(|()| done.buffers[0].bytes().unwrap().to_vec())
    }

    pub(crate) fn read(&mut self, from: Segment) -> Result<Vec<u8>, Fault> {
        self.run(Kind::Read, vec![0; from.length as usize], |memory| {
            Work::read(memory, remote(from))
        })
    }

    pub(crate) fn write(&mut self, to: Segment, bytes: &[u8]) -> Result<(), Fault> {
        self.run(Kind::Write, bytes.to_vec(), |memory| {
            Work::write(memory, remote(to))
        })
        .map(drop)
    }

    pub(crate) fn expose(&self, bytes: Vec<u8>) -> (OpenRegion, Segment) {
        let length = bytes.len() as u32;
        let region = self
            .queue
            .domain()
            .open(bytes, Access::READ | Access::WRITE)
            .unwrap();
        let at = region.remote();
        (
            region,
            Segment {
                handle: at.key.0,
                length,
                offset: at.address,
            },
        )
    }
}

pub(crate) fn contents(region: OpenRegion) -> Vec<u8> {
    let Memory::Piece(piece) = region.close().unwrap() else {
        panic!()
    };
    piece.bytes().unwrap().to_vec()
}

impl Wire for Raw {
    fn send(&mut self, message: &[u8]) {
        // The connection may fail over this very message, before it is acknowledged.
        let _ = self.run(Kind::Send, message.to_vec(), Work::send);
    }

    fn recv(&mut self) -> Vec<u8> {
        while self.arrived.is_empty() {
            self.step().result.unwrap();
        }
        self.arrived.pop_front().unwrap()
    }
}

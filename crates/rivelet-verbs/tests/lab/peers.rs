//! Conversations with rdma-core's own programs.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::process::{Child, Command, Stdio};

use rivelet_verbs::{
    Access, Completion, Kind, PairAddress, PairOptions, RemoteAddress, RemoteKey, Work,
};

use crate::fixture::{Side, device, eventually, ip, moved, path_to_self, pattern, port};
use crate::manager::{accept, dial, listen};

const ROUNDS: u64 = 20;

/// A program that is killed if its test ends first.
struct Program(Child);

impl Program {
    fn start(line: &str) -> Self {
        let mut words = line.split(' ');
        let mut command = Command::new(words.next().unwrap());
        Self(command.args(words).stdout(Stdio::piped()).spawn().unwrap())
    }

    /// What it printed. It must succeed.
    fn output(mut self) -> String {
        let text = std::io::read_to_string(self.0.stdout.take().unwrap()).unwrap();
        assert!(self.0.wait().unwrap().success(), "{text}");
        text
    }
}

impl Drop for Program {
    fn drop(&mut self) {
        let _ = (self.0.kill(), self.0.wait());
    }
}

/// Sends, and returns the message that answers.
fn exchange(side: &mut Side, work: Work<'_>) -> Completion {
    side.pair().post(work).unwrap();
    let mut both = [side.next(), side.next()]
        .into_iter()
        .inspect(|done| done.result.unwrap());
    both.find(|done| done.kind == Kind::Receive).unwrap()
}

/// rping's one message: an address, a key and a length, big-endian.
fn advertisement(at: RemoteAddress, len: u32) -> Vec<u8> {
    [
        &at.address.to_be_bytes()[..],
        &at.key.0.to_be_bytes(),
        &len.to_be_bytes(),
    ]
    .concat()
}

fn advertised(received: &Completion) -> (RemoteAddress, usize) {
    let all = u128::from_be_bytes(moved(received).try_into().unwrap());
    (
        RemoteAddress {
            address: (all >> 64) as u64,
            key: RemoteKey((all >> 32) as u32),
        },
        all as u32 as usize,
    )
}

#[test]
fn rping_server_reads_our_text_and_writes_it_back() {
    let address = listen().1;
    let server = Program::start(&format!(
        "rping -s -v -S 1000 -C {ROUNDS} -a {} -p {}",
        ip(),
        address.port()
    ));
    let (mut side, _) = eventually(|| dial(address, b"").ok());
    for round in 0..ROUNDS {
        let text = format!("{:->998}{}\0", "rivelet", round % 10).into_bytes();
        for (memory, access) in [
            (side.memory(&*text), Access::READ),
            (side.zeros(1000), Access::WRITE),
        ] {
            let at = side.pair().grant(memory, access, 0).unwrap();
            exchange(&mut side, Work::send(&advertisement(at, 1000)[..]));
            side.pair().revoke(at.key).unwrap();
            side.post_receive(64);
            assert!(side.expect(Kind::Grant).buffers[0].bytes().unwrap() == text);
        }
    }
    drop(side);
    assert_eq!(
        server.output().matches("---rivelet").count(),
        ROUNDS as usize
    );
}

#[test]
fn rping_client_finds_its_data_read_and_written_back() {
    let (mut listener, address) = listen();
    let client = Program::start(&format!(
        "rping -c -v -V -S 1000 -C {ROUNDS} -a {} -p {}",
        ip(),
        address.port()
    ));
    let (mut side, _) = accept(&mut listener, b"");
    let go_ahead = || Work::send(&[0; 16][..]);
    let mut source = side.expect(Kind::Receive);
    for round in 0..ROUNDS {
        let (at, len) = advertised(&source);
        let text = side.run(Work::read(side.zeros(len), at));
        assert!(moved(&text).starts_with(format!("rdma-ping-{round}: ").as_bytes()));
        side.post_receive(64);
        let (at, _) = advertised(&exchange(&mut side, go_ahead()));
        side.run(Work::write(text.buffers, at)).result.unwrap();
        side.post_receive(64);
        if round + 1 < ROUNDS {
            source = exchange(&mut side, go_ahead());
        }
    }
    side.pair().post(go_ahead()).unwrap();
    assert_eq!(
        client.output().matches("ping data: rdma-ping-").count(),
        ROUNDS as usize
    );
}

/// Starts one of the pingpong servers, and swaps addresses with it. It sends back what it received.
fn meet(program: &str, side: &mut Side) -> (Program, PairAddress) {
    let (port, tcp_port) = (port(), fastrand::u16(20_000..30_000));
    let entry = path_to_self().gid().unwrap_or(&port.gids()[0]).clone();
    let server = Program::start(&format!(
        "{program} -e -s 1000 -n {ROUNDS} -p {tcp_port} -g {} -d {}",
        entry.index(),
        device().name()
    ));
    let mut socket = eventually(|| TcpStream::connect(("127.0.0.1", tcp_port)).ok());
    let (ours, gid) = (
        side.pair().address().unwrap(),
        u128::from_be_bytes(entry.gid().octets()),
    );
    let line = format!(
        "{:04x}:{:06x}:{:06x}:{gid:032x}\0",
        port.lid(),
        ours.number(),
        ours.first_packet()
    );
    socket.write_all(line.as_bytes()).unwrap();
    let mut theirs = vec![0; line.len()];
    socket.read_exact(&mut theirs).unwrap();
    socket.write_all(b"done\0").unwrap();
    let field = |range| u32::from_str_radix(str::from_utf8(&theirs[range]).unwrap(), 16).unwrap();
    (
        server,
        PairAddress::new(
            port.summary().with_only(&entry),
            field(5..11),
            field(12..18),
        )
        .unwrap(),
    )
}

#[test]
fn rc_pingpong_echoes_our_messages() {
    let mut side = Side::on(&device(), PairOptions::reliable());
    let (server, address) = meet("ibv_rc_pingpong", &mut side);
    side.pair().connect(&address).unwrap();
    for round in 0..ROUNDS {
        side.post_receive(1000);
        let work = Work::send(side.memory(pattern(round, 1000)));
        assert!(moved(&exchange(&mut side, work)) == pattern(round, 1000));
    }
    assert!(server.output().contains(&format!("{ROUNDS} iters")));
}

#[test]
fn ud_pingpong_echoes_our_datagrams() {
    const QUEUE_KEY: u32 = 0x1111_1111;
    let mut side = Side::on(&device(), PairOptions::datagram(QUEUE_KEY));
    let (server, address) = meet("ibv_ud_pingpong", &mut side);
    let handle = side
        .queue
        .domain()
        .address_handle(port().path_to(address.port(), None).unwrap().attributes())
        .unwrap();
    for round in 0..ROUNDS {
        side.post_receive(1040);
        let work = Work::send_to(
            side.memory(pattern(round, 1000)),
            &handle,
            address.number(),
            QUEUE_KEY,
        );
        let echo = exchange(&mut side, work);
        assert!(
            moved(&echo)[40..] == pattern(round, 1000) && echo.sender == Some(address.number())
        );
    }
    assert!(server.output().contains(&format!("{ROUNDS} iters")));
}

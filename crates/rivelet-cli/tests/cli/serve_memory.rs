//! What clients can make `serve` hold.

use std::fs;
use std::time::Duration;

use rivelet::{Connection, Endpoint, Message, Reason, Transport};

use crate::support::{PATIENCE, Place, RIVELET, json};

const ECHO: u16 = 1;
const LEND: u16 = 4;
const RESERVE: u16 = 6;
const LARGEST: u64 = 64 << 20;

fn connect(place: &Place) -> Connection {
    let builder = Endpoint::builder().transports([Transport::Tcp]);
    let builder = builder.secret_file(place.own_secret()).unwrap();
    let endpoint = builder.max_message(1 << 30).build().unwrap();
    let address = fs::read_to_string(place.path("address")).unwrap();
    let connecting = endpoint.connect(address).hello("rivelet probe 1");
    connecting.wait().unwrap()
}

fn ask(client: &Connection, tag: u16, size: u64) {
    let request = Message::new(size.to_le_bytes(), []).with_tag(tag);
    client.send(request).wait().unwrap();
}

fn answer(client: &Connection) -> Result<u16, String> {
    let answer = client.recv().wait_timeout(PATIENCE).expect("none came");
    Ok(answer.map_err(|error| error.to_string())?.unwrap().tag())
}

fn assert_pings(place: &Place, size: &str) {
    let mut ping = place.rivelet(&format!("ping @address --count 2 --json --size {size}"));
    assert_eq!(json(ping.output().unwrap())["received"], 2);
}

#[test]
fn leases_and_echoes_share_one_budget_that_small_pings_pass() {
    let place = Place::new();
    let _server = place.listen(&mut place.rivelet("serve"));
    let holders = [LEND, RESERVE, LEND, RESERVE].map(|tag| {
        let client = connect(&place);
        ask(&client, tag, LARGEST);
        assert_eq!(answer(&client), Ok(tag));
        client
    });
    let [quitter, waiter] = [(); 2].map(|()| {
        let client = connect(&place);
        ask(&client, LEND, LARGEST);
        let early = client.recv().wait_timeout(Duration::from_millis(300));
        assert!(early.is_none(), "{early:?}");
        client
    });
    assert_pings(&place, "4k");
    quitter.abort(Reason::new(0, "bored"));
    holders[0].abort(Reason::new(0, "done"));
    assert_eq!(answer(&waiter), Ok(LEND));
    holders[1].close().wait().unwrap();
    assert_pings(&place, "64MiB");
}

#[test]
fn client_cannot_go_past_its_share() {
    let place = Place::new();
    let _server = place.listen(&mut place.rivelet("serve"));
    let client = connect(&place);
    ask(&client, RESERVE, 10_000);
    assert_eq!(answer(&client), Ok(RESERVE));
    let echo = Message::from(vec![0; 10_001]).with_tag(ECHO);
    client.send(echo).wait().unwrap();
    assert!(answer(&client).unwrap_err().contains("was not reserved"));

    let client = connect(&place);
    ask(&client, LEND, 10_000);
    assert_eq!(answer(&client), Ok(LEND));
    ask(&client, LEND, 10_000);
    assert!(answer(&client).unwrap_err().contains("only once"));
}

#[test]
fn lease_that_cannot_be_allocated_fails_that_client_alone() {
    let place = Place::new();
    let mut limited = place.command("sh");
    limited
        .args(["-ec", r#"ulimit -v 900000; exec "$@""#, "sh", RIVELET])
        .args(["serve", "--transport", "tcp"])
        // Each further arena would reserve address space.
        .envs([("RIVELET_MAX_MESSAGE", "1GiB"), ("MALLOC_ARENA_MAX", "1")]);
    let _server = place.listen(&mut limited);
    let client = connect(&place);
    ask(&client, LEND, 1 << 30);
    assert!(answer(&client).unwrap_err().contains("out of memory"));
    assert_pings(&place, "1MiB");
}

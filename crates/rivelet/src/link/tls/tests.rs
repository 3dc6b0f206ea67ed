//! Key exchanges with each other, and with a side that runs TLS honestly and lies in its proof.

use std::sync::Arc;

use rivelet_proto::handshake::Role::{self, Dialler, Listener};
use rivelet_proto::{Error, ErrorKind};
use rustls::{ClientConnection, ServerConnection};

use super::{Evidence, KeyExchange, Peer, Secret, Security, Tls};
use crate::link::channel::Found;

const SECRET: &str = "correct horse battery staple";

#[allow(deprecated, reason = "it is the default provider")]
fn knowing(secrets: &[&str]) -> Security {
    let security = Security::new(&Arc::new(rustls::crypto::ring::default_provider())).unwrap();
    let secrets = secrets.iter().map(|it| Secret::new(it.as_bytes()).unwrap());
    (security.with_evidence(&Evidence::Secrets(secrets.collect()))).unwrap()
}

fn exchange(role: Role, security: &Security) -> KeyExchange {
    KeyExchange::new(role, security.clone(), String::new())
}

fn output(tls: Option<&mut Tls>) -> Vec<u8> {
    let mut bytes = Vec::new();
    let keep = |records: &[std::io::IoSlice<'_>]| {
        records.iter().for_each(|it| bytes.extend_from_slice(it));
        Ok(())
    };
    tls.unwrap().transmit(keep).unwrap();
    bytes
}

/// The peer of the dialler, and that of the listener.
fn run(mut sides: [KeyExchange; 2]) -> Result<[Peer; 2], Error> {
    let (mut peers, mut said) = ([None, None], Vec::new());
    for side in [0, 1, 0, 1, 0] {
        peers[side] = sides[side].advance(&said)?;
        said = output(sides[side].tls());
    }
    Ok(peers.map(Option::unwrap))
}

/// Finishes TLS with `victim`, in the other role. Also returns the proof, if that has come.
fn terminate(victim: &mut KeyExchange, role: Role, own: &Security) -> (Tls, Option<Vec<u8>>) {
    let (configs, name) = (own.configs(), "peer".try_into().unwrap());
    let mut tls = Tls::new(match role {
        Dialler => ClientConnection::new(configs.dialler.clone(), name)
            .unwrap()
            .into(),
        Listener => ServerConnection::new(configs.listener.clone())
            .unwrap()
            .into(),
    });
    let mut found = Found::default();
    for _ in 0..2 {
        assert!(victim.advance(&output(Some(&mut tls))).unwrap().is_none());
        tls.decrypt(&output(victim.tls()), &mut found).unwrap();
    }
    (tls, found.frames.pop())
}

#[track_caller]
fn refusal_of(proof: &[u8], mut tls: Tls, mut victim: KeyExchange) -> String {
    tls.encrypt([proof, &[], &[]], &[]).unwrap();
    let error = victim.advance(&output(Some(&mut tls))).err().unwrap();
    assert_eq!(error.kind(), ErrorKind::Unauthenticated);
    error.to_string()
}

fn binding(tls: &Tls) -> [u8; 32] {
    let label = b"EXPORTER-Channel-Binding";
    (tls.connection.export_keying_material([0; 32], label, None)).unwrap()
}

#[test]
fn each_side_learns_the_hash_of_the_others_key() {
    let (dialler, listener) = (
        knowing(&[SECRET]),
        knowing(&["another of sixteen bytes", SECRET]),
    );
    let peers = run([exchange(Dialler, &dialler), exchange(Listener, &listener)]).unwrap();
    assert_eq!(
        peers.map(|it| it.incarnation),
        [listener.incarnation(), dialler.incarnation()]
    );
    assert_ne!(listener.incarnation(), dialler.incarnation());
}

#[test]
fn relay_cannot_join_two_handshakes() {
    // With no secret it is the signature that gives the relay away.
    for (secrets, words) in [
        (&[SECRET][..], "secret is not the listener's"),
        (&[], "could not prove its identity"),
    ] {
        let mut dialler = exchange(Dialler, &knowing(secrets));
        let mut listener = exchange(Listener, &knowing(secrets));
        let (_, proof) = terminate(&mut dialler, Listener, &knowing(&[]));
        let (onward, nothing) = terminate(&mut listener, Dialler, &knowing(&[]));
        assert!(nothing.is_none(), "the listener proved first");
        let error = refusal_of(&proof.unwrap(), onward, listener);
        assert!(error.contains(words), "{error}");
    }
}

#[test]
fn false_listener_can_neither_return_a_proof_nor_leave_the_secret_out() {
    for is_returned in [true, false] {
        let (mut dialler, own) = (exchange(Dialler, &knowing(&[SECRET])), knowing(&[]));
        let (tls, proof) = terminate(&mut dialler, Listener, &own);
        let signature = own.identity.sign(Listener, &binding(&tls)).unwrap();
        let mac = if is_returned {
            &proof.as_ref().unwrap()[96..]
        } else {
            &[]
        };
        let error = refusal_of(
            &[&own.identity.public, &signature[..], mac].concat(),
            tls,
            dialler,
        );
        assert_eq!(
            error,
            "the listener could not prove that it has the dialler's secret"
        );
    }
}

#[test]
fn peer_that_has_the_secret_cannot_claim_anothers_identity() {
    let (thief, owner) = (knowing(&[SECRET]), knowing(&[SECRET]));
    let mut listener = exchange(Listener, &knowing(&[SECRET]));
    let (tls, _) = terminate(&mut listener, Dialler, &thief);
    let (binding, key) = (binding(&tls), owner.identity.public);
    let signature = thief.identity.sign(Dialler, &binding).unwrap();
    let mac = thief.secrets[0].prove(Dialler, &[binding, key].concat());
    let error = refusal_of(&[&key, &signature[..], &mac].concat(), tls, listener);
    assert_eq!(error, "the dialler could not prove its identity");
}

#[test]
fn route_is_bound_to_its_own_first_session() {
    let (dialler, listener) = (knowing(&[]), knowing(&[]));
    let [first, second] = [(); 2]
        .map(|()| run([exchange(Dialler, &dialler), exchange(Listener, &listener)]).unwrap());
    let route = |other: &Peer| {
        run([
            first[0].exchange_on_route(Dialler),
            other.exchange_on_route(Listener),
        ])
    };
    assert!(route(&first[1]).is_ok());
    assert_eq!(
        route(&second[1]).err().unwrap().kind(),
        ErrorKind::Unauthenticated
    );
}

#[test]
fn side_that_has_refused_a_body_can_still_say_why() {
    let mut sides = [Dialler, Listener].map(|role| exchange(role, &knowing(&[])));
    let mut said = Vec::new();
    for side in [0, 1, 0, 1, 0] {
        sides[side].advance(&said).unwrap();
        said = output(sides[side].tls());
    }
    let [mut sender, mut receiver] = sides.map(|it| it.into_tls().unwrap());
    // The handshake left it paused.
    receiver.decrypt(&[], &mut Found::default()).unwrap();
    sender.encrypt([b"frame", &[], &[]], &[7; 100_000]).unwrap();
    for part in output(Some(&mut sender)).chunks(30_000) {
        assert!(receiver.decrypt(part, &mut Found::default()).is_err());
    }

    receiver.encrypt([b"why", &[], &[]], &[]).unwrap();
    let mut found = Found::default();
    for records in [&[][..], &output(Some(&mut receiver))] {
        sender.decrypt(records, &mut found).unwrap();
    }
    assert_eq!(found.frames, [b"why"]);
}

/// It agrees with Python's `hmac`.
#[test]
fn proof_of_a_secret_has_fixed_bytes() {
    let mac = Secret::new(SECRET.as_bytes())
        .unwrap()
        .prove(Dialler, &[7; 64]);
    assert_eq!(
        data_encoding::HEXLOWER.encode(&mac),
        "a7a7d1e1aeb18a4ec3d0ee317874f0f39c88270ab822059e83880a2bc4215aaa"
    );
}

//! Who gets in when each side has a certificate.

use std::fs;
use std::sync::mpsc;

use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, IsCa, KeyPair, date_time_ymd};
use rivelet::{Credentials, Endpoint, ErrorKind, ListenOptions};

use crate::executor::Resolve;
use crate::fixture::{Link, accept, assert_alive, connect, eventually, listen};

crate::tests! {
    both_sides_and_the_filter_see_the_peers_certificate,
    certificate_is_checked_against_the_dialled_name_or_a_given_one,
    expired_or_foreign_certificate_is_named,
    certificate_files_are_read_however_they_were_saved,
}

struct Authority(CertifiedIssuer<'static, KeyPair>);

impl Authority {
    fn new(name: &str) -> Self {
        let mut params = CertificateParams::default();
        params
            .distinguished_name
            .push(rcgen::DnType::CommonName, name);
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        Self(CertifiedIssuer::self_signed(params, KeyPair::generate().unwrap()).unwrap())
    }

    fn issue(&self, name: &str, last_year: i32) -> (rcgen::Certificate, KeyPair) {
        let mut params = CertificateParams::new([name.to_owned()]).unwrap();
        params.not_after = date_time_ymd(last_year, 1, 1);
        let key = KeyPair::generate().unwrap();
        (params.signed_by(&key, &self.0).unwrap(), key)
    }

    /// An endpoint that trusts this authority.
    fn endpoint(&self, link: Link, (certificate, key): &(rcgen::Certificate, KeyPair)) -> Endpoint {
        let (chain, roots) = (vec![certificate.der().clone()], vec![self.0.der().clone()]);
        let key = key.serialize_der().try_into().unwrap();
        let credentials = Credentials::certificate(chain, key, roots).unwrap();
        link.builder().credentials(credentials).build().unwrap()
    }
}

const VALID: i32 = 4000;
const EXPIRED: i32 = 2001;

fn both_sides_and_the_filter_see_the_peers_certificate(link: Link) {
    let authority = Authority::new("ours");
    let (client, server) = (
        authority.issue("client", VALID),
        authority.issue("127.0.0.1", VALID),
    );
    let (tell, told) = mpsc::channel();
    let options = ListenOptions::new().filter(move |hello| {
        tell.send((hello.peer_id(), hello.peer_certificates().to_vec()))
            .unwrap();
        Ok(())
    });
    let listener = authority
        .endpoint(link, &server)
        .listen_with("127.0.0.1:0", options)
        .unwrap();
    let dialler = authority.endpoint(link, &client);
    let (near, far) = connect(&dialler, &listener);
    assert_alive(&near, &far);
    assert_eq!(near.path().is_encrypted(), link.is_encrypted());
    assert_eq!(near.peer_certificates(), [server.0.der().clone()]);
    assert_eq!(far.peer_certificates(), [client.0.der().clone()]);
    assert_eq!(
        told.recv().unwrap(),
        (dialler.id(), vec![client.0.der().clone()])
    );
    assert!(link.pair().near.peer_certificates().is_empty());

    // Replicas share a certificate, and no identity.
    assert_ne!(authority.endpoint(link, &client).id(), dialler.id());
}

fn certificate_is_checked_against_the_dialled_name_or_a_given_one(link: Link) {
    let authority = Authority::new("ours");
    let listener = listen(&authority.endpoint(link, &authority.issue("localhost", VALID)));
    let client = authority.endpoint(link, &authority.issue("client", VALID));
    let by_name = || client.connect(format!("localhost:{}", listener.local_addr().port()));
    let by_address = || client.connect(listener.address());
    for dial in [by_name(), by_address().server_name("localhost")] {
        assert_alive(&dial.resolve().unwrap(), &accept(&listener));
    }
    for (dial, name) in [
        (by_address(), "127.0.0.1"),
        (by_address().server_name("other"), "other"),
    ] {
        let error = dial.resolve().unwrap_err();
        let words = format!("the listener's certificate is not for the name {name:?}");
        assert!(error.to_string().contains(&words), "{error}");
    }
}

fn expired_or_foreign_certificate_is_named(link: Link) {
    let (ours, theirs) = (Authority::new("ours"), Authority::new("theirs"));
    let [good, expired, foreign] = [(&ours, VALID), (&ours, EXPIRED), (&theirs, VALID)]
        .map(|(by, year)| by.issue("127.0.0.1", year));
    for (client, server, words) in [
        (&expired, &good, "the dialler's certificate has expired"),
        (&good, &expired, "the listener's certificate has expired"),
        (
            &foreign,
            &good,
            "the dialler's certificate is not from an authority that the listener trusts",
        ),
        (
            &good,
            &foreign,
            "the listener's certificate is not from an authority that the dialler trusts",
        ),
    ] {
        let server = ours.endpoint(link, server);
        let listener = listen(&server);
        let error = ours
            .endpoint(link, client)
            .connect(listener.address())
            .resolve()
            .unwrap_err();
        assert!(
            error.kind() == ErrorKind::Unauthenticated && error.to_string().contains(words),
            "{error}"
        );
        eventually(|| server.stats().refused_handshakes.unauthenticated == 1);
    }
}

fn certificate_files_are_read_however_they_were_saved(link: Link) {
    let (authority, folder) = (Authority::new("ours"), tempfile::tempdir().unwrap());
    let (certificate, key) = authority.issue("127.0.0.1", VALID);
    let [own, roots] = ["own.pem", "roots.pem"].map(|name| folder.path().join(name));
    let read = || Credentials::certificate_files(&own, &own, &roots);
    let savers: [fn(&str) -> Vec<u8>; 4] = [
        |text| text.into(),
        |text| format!("\u{feff}{}", text.replace('\n', "\r\n")).into(),
        |text| format!("a remark\n  {}", text.replace('\n', " \n  ")).into(),
        |text| {
            format!("\u{feff}{text}")
                .encode_utf16()
                .flat_map(u16::to_le_bytes)
                .collect()
        },
    ];
    for save in savers {
        fs::write(&own, save(&(certificate.pem() + &key.serialize_pem()))).unwrap();
        fs::write(&roots, save(&authority.0.pem())).unwrap();
        let pair = link.pair_with(|builder| builder.credentials(read().unwrap()));
        assert_eq!(pair.far.peer_certificates(), [certificate.der().clone()]);
    }

    fs::write(&own, certificate.pem()).unwrap();
    assert!(
        read()
            .unwrap_err()
            .to_string()
            .ends_with("holds no unencrypted private key in PEM form")
    );
    fs::write(
        &own,
        certificate.pem() + &KeyPair::generate().unwrap().serialize_pem(),
    )
    .unwrap();
    assert_eq!(format!("{:?}", read().unwrap()), "Credentials(<hidden>)");
    let error = link
        .endpoint()
        .set_credentials(read().unwrap())
        .unwrap_err();
    assert!(
        error
            .to_string()
            .starts_with("cannot use the certificate with its key"),
        "{error}"
    );
}

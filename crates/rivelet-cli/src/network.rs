//! Listening and connecting, as every command does it.

use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use rivelet::{
    Builder, Connection, Endpoint, ErrorKind, ListenOptions, Listener, Message, Reason, Target,
};
use signal_hook::consts::{SIGINT, SIGTERM};
use signal_hook::iterator::Signals;

use crate::args::{Dialling, Listening, Network};
use crate::destination;
use crate::{input, output, secret};

/// What a pair of commands speak to each other.
pub(crate) struct Service {
    pub(crate) hello: &'static str,
    /// What a client of another service is told.
    pub(crate) refusal: &'static str,
}

impl Network {
    /// The environment wins over `defaults`, and flags over both.
    pub(crate) fn builder(&self, defaults: Builder) -> Result<Builder> {
        let mut builder = defaults.from_env()?;
        if let Some(transports) = &self.transport {
            builder = builder.transports(transports.clone());
        }
        if let Some(path) = &self.secret_file {
            builder = builder.secret_file(path)?;
        }
        if self.no_secret {
            builder = builder.credentials(None).admit_anyone(true);
        }
        if self.trusted_network {
            builder = builder.trusted_network(true);
        }
        Ok(builder)
    }

    /// Like [`Self::builder`], with the user's own secret unless another or none was asked for.
    pub(crate) fn settings(&self, defaults: Builder) -> Result<Settings> {
        let (mut builder, mut own_secret) = (self.builder(defaults)?, None);
        if builder.is_confined_to_loopback() {
            let path = own_secret.insert(secret::default_path()?);
            builder = builder.credentials(secret::read_or_make(path)?);
        }
        Ok(Settings {
            builder,
            own_secret,
        })
    }
}

#[derive(Clone)]
pub(crate) struct Settings {
    pub(crate) builder: Builder,
    /// The file of the default secret, if that is in use.
    pub(crate) own_secret: Option<PathBuf>,
}

impl Settings {
    /// Where the secrets differ, the error says how to make them agree.
    pub(crate) fn connect(
        self,
        target: Target,
        service: &Service,
    ) -> Result<(Endpoint, Connection)> {
        let endpoint = self.builder.build()?;
        let fix = match &self.own_secret {
            Some(path) => format!("copy the listener's secret file to {path:?}"),
            None => "give --secret-file a copy of the listener's secret file".to_owned(),
        };
        match endpoint.connect(target).hello(service.hello).wait() {
            Err(error) if error.kind() == ErrorKind::Unauthenticated => Err(anyhow!(
                "{error}: {fix} (by default its user's ~/.config/rivelet/secret), or pass --no-secret on both sides"
            )),
            connected => Ok((endpoint, connected?)),
        }
    }
}

/// Reads an ADDRESS of the command line.
pub(crate) fn parse_target(address: &str) -> Result<Target> {
    let Some(path) = address.strip_prefix('@') else {
        return Ok(address.parse()?);
    };
    let text = input::read_text(Some(Path::new(path)))?;
    text.parse()
        .with_context(|| format!("cannot use the address in {path:?}"))
}

impl Dialling {
    pub(crate) fn connect(&self, service: &Service) -> Result<(Endpoint, Connection)> {
        let target = parse_target(&self.address)?;
        (self.network.settings(Endpoint::builder())?).connect(target, service)
    }
}

impl Listening {
    pub(crate) fn address_target(&self) -> Result<Option<destination::Target>> {
        let path = self.address_file.as_deref();
        path.map(destination::Target::find).transpose()
    }

    /// SIGINT or SIGTERM shuts the endpoint down, with `grace` for its connections to close.
    pub(crate) fn listen(
        &self,
        service: &'static Service,
        address_file: Option<destination::Target>,
        grace: Duration,
    ) -> Result<(Endpoint, Listener)> {
        let mut address_file = address_file.map(destination::Target::open).transpose()?;
        if let Some(file) = &mut address_file {
            // A FIFO's reader is waited for while a signal can still end the process.
            file.write(b"")?;
        }
        let endpoint = self
            .network
            .settings(Endpoint::builder())?
            .builder
            .build()?;
        let options = self
            .advertise
            .iter()
            .cloned()
            .fold(ListenOptions::new(), ListenOptions::advertise);
        let options = options.filter(|hello| match hello.bytes() == service.hello.as_bytes() {
            true => Ok(()),
            false => Err(Reason::new(0, service.refusal)),
        });
        let listener = endpoint.listen_with(&self.listen, options)?;

        let mut signals = Signals::new([SIGINT, SIGTERM]).context("cannot catch signals")?;
        let stopped = endpoint.clone();
        std::thread::spawn(move || {
            // A second signal cuts the grace short.
            for (_, grace) in signals.forever().zip([grace, Duration::ZERO]) {
                drop(stopped.shutdown(grace));
            }
        });

        if let Some(mut file) = address_file {
            file.write(format!("{}\n", listener.address()).as_bytes())?;
            file.commit()?;
        }
        output::note(format_args!(
            "listening on {} as {}",
            listener.local_addr(),
            listener.address()
        ));
        Ok((endpoint, listener))
    }
}

/// The next message, which must have `tag`.
#[inline]
pub(crate) fn expect(connection: &Connection, tag: u16) -> Result<Message> {
    match connection.recv().wait()? {
        Some(message) if message.tag() == tag => Ok(message),
        Some(message) => Err(unexpected(&message)),
        None => Err(anyhow!(
            "the peer closed the connection before it had answered"
        )),
    }
}

pub(crate) fn unexpected(message: &Message) -> anyhow::Error {
    anyhow!(
        "the peer sent a message of the unexpected kind {}",
        message.tag()
    )
}

/// The header as a little-endian number.
pub(crate) fn number(message: &Message) -> Result<u64> {
    Ok(u64::from_le_bytes(
        message
            .header()
            .try_into()
            .map_err(|_| unexpected(message))?,
    ))
}

/// Tells the peer why this side is giving up, if it is.
pub(crate) fn abort_on_error<T>(connection: &Connection, result: Result<T>) -> Result<T> {
    result.inspect_err(|error| connection.abort(Reason::new(0, &format!("{error:#}"))))
}

/// Closes once the job is done. By then a failure to close changes nothing, so it is not reported.
pub(crate) fn hang_up(connection: &Connection) {
    connection.close().wait_timeout(Duration::from_secs(1));
}

//! This program again, as a server in a second process.

use std::io::{self, BufRead, BufReader, Write};
use std::process::{Child, Command, Stdio};

use rivelet::Address;

const FLAG: &str = "--serve";

/// Dropping it kills the process.
pub(crate) struct ServerProcess {
    child: Child,
    pub(crate) address: Address,
}

impl ServerProcess {
    /// Runs this program with `--serve AT` and more `variables`, and waits until it listens.
    pub(crate) fn start(at: &str, variables: &[(&str, &str)]) -> io::Result<Self> {
        let mut child = Command::new(std::env::current_exe()?)
            .args([FLAG, at])
            .envs(variables.iter().copied())
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()?;
        let output = BufReader::new(child.stdout.take().expect("it is piped"));
        let line = (output.lines().next())
            .ok_or_else(|| io::Error::other("the server did not start"))??;
        let address = line.parse().map_err(io::Error::other)?;
        Ok(Self { child, address })
    }

    /// Asks the server to stop, and fails unless it exits with success.
    pub(crate) fn stop(mut self) -> io::Result<()> {
        // Waiting closes its standard input.
        match self.child.wait()? {
            status if status.success() => Ok(()),
            status => Err(io::Error::other(format!("the server ended with {status}"))),
        }
    }
}

impl Drop for ServerProcess {
    fn drop(&mut self) {
        let _ = self.child.kill().and_then(|()| self.child.wait());
    }
}

/// Where to listen, if this process is the server.
pub(crate) fn serve_at() -> Option<String> {
    std::env::args().skip_while(|word| word != FLAG).nth(1)
}

/// Prints the server's address, then blocks until its standard input ends, as it does if the
/// parent dies.
pub(crate) fn announce_and_wait(address: &Address) -> io::Result<()> {
    writeln!(io::stdout(), "{address}")?;
    io::copy(&mut io::stdin(), &mut io::sink()).map(drop)
}

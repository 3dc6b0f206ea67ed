//! The headers of ONC RPC calls and replies (RFC 5531 §9, and Appendix A for AUTH_SYS).

use crate::xdr::{Reader, put_opaque, put_words};
use crate::{Error, ErrorKind};

pub(crate) const CALL: u32 = 0;
const REPLY: u32 = 1;
const RPC_VERSION: u32 = 2;
const ACCEPTED: u32 = 0;
const DENIED: u32 = 1;
const AUTH_NONE: u32 = 0;
const AUTH_SYS: u32 = 1;
const AUTH_BADCRED: u32 = 1;
const MAX_AUTH: usize = 400;
const MAX_HOST: usize = 255;
const MAX_GROUPS: usize = 16;
/// The longest header of an accepted reply.
pub(crate) const MAX_REPLY_HEADER: usize = 24 + MAX_AUTH;

/// Who a caller says that it is. Nothing proves it.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Auth {
    /// AUTH_NONE.
    #[default]
    None,
    /// AUTH_SYS.
    Sys(AuthSys),
    /// Any other flavour, with a body of at most 400 bytes.
    Other {
        /// The flavour's number.
        flavor: u32,
        /// Its bytes.
        body: Vec<u8>,
    },
}

/// A Unix identity. The format is fixed, so its fields are public.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct AuthSys {
    /// Any number that the caller likes.
    pub stamp: u32,
    /// The name of the caller's machine, in at most 255 bytes.
    pub host: Vec<u8>,
    /// The user.
    pub uid: u32,
    /// The group.
    pub gid: u32,
    /// At most 16 further groups.
    pub gids: Vec<u32>,
}

impl Auth {
    fn encode(&self, out: &mut Vec<u8>) -> Result<(), Error> {
        let mut own = Vec::new();
        let (flavor, body) = match self {
            Self::None => (AUTH_NONE, &own),
            Self::Sys(AuthSys {
                stamp,
                host,
                uid,
                gid,
                gids,
            }) if host.len() <= MAX_HOST && gids.len() <= MAX_GROUPS => {
                put_words(&mut own, &[*stamp]);
                put_opaque(&mut own, host);
                put_words(&mut own, &[*uid, *gid, gids.len() as u32]);
                put_words(&mut own, gids);
                (AUTH_SYS, &own)
            }
            Self::Other { flavor, body } if body.len() <= MAX_AUTH => (*flavor, body),
            _ => {
                return Err(Error::invalid(
                    "a credential has at most 400 bytes, and AUTH_SYS at most 255 of host name and 16 groups",
                ));
            }
        };
        put_words(out, &[flavor]);
        put_opaque(out, body);
        Ok(())
    }

    fn decode(input: &mut Reader<'_>) -> Option<Self> {
        let (flavor, body) = (input.word()?, input.opaque(MAX_AUTH)?);
        let mut sys = Reader::new(body);
        Some(match flavor {
            AUTH_NONE => Self::None,
            AUTH_SYS => Self::Sys(AuthSys {
                stamp: sys.word()?,
                host: sys.opaque(MAX_HOST)?.to_vec(),
                uid: sys.word()?,
                gid: sys.word()?,
                gids: (0..sys.word().filter(|&count| count as usize <= MAX_GROUPS)?)
                    .map(|_| sys.word())
                    .collect::<Option<_>>()?,
            }),
            _ => Self::Other {
                flavor,
                body: body.to_vec(),
            },
        })
    }
}

/// What a call asks for, and who asks. Its verifier is AUTH_NONE.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct CallHeader {
    /// The program, such as 100003 for NFS.
    pub program: u32,
    /// The program's version.
    pub version: u32,
    /// The procedure. 0 does nothing, in every program.
    pub procedure: u32,
    /// The credential.
    pub credential: Auth,
}

impl CallHeader {
    /// A header with AUTH_NONE.
    pub fn new(program: u32, version: u32, procedure: u32) -> Self {
        Self {
            program,
            version,
            procedure,
            credential: Auth::None,
        }
    }

    /// Sets the credential.
    #[must_use]
    pub fn with_credential(self, credential: Auth) -> Self {
        Self { credential, ..self }
    }

    /// Appends the header of a call. Its arguments go next.
    ///
    /// # Errors
    ///
    /// The credential is over the protocol's limits. Nothing is appended.
    pub fn encode(&self, xid: u32, out: &mut Vec<u8>) -> Result<(), Error> {
        let before = out.len();
        put_words(
            out,
            &[
                xid,
                CALL,
                RPC_VERSION,
                self.program,
                self.version,
                self.procedure,
            ],
        );
        self.credential
            .encode(out)
            .inspect_err(|_| out.truncate(before))?;
        Auth::None.encode(out)
    }

    /// Reads a call, and returns its header and its arguments.
    ///
    /// # Errors
    ///
    /// The status to answer the call with.
    pub fn decode(call: &[u8]) -> Result<(Self, &[u8]), Status> {
        let mut input = Reader::new(call);
        let [Some(_xid), Some(CALL), Some(rpc_version)] = [(); 3].map(|()| input.word()) else {
            return Err(Status::GarbageArguments);
        };
        if rpc_version != RPC_VERSION {
            return Err(Status::RpcMismatch {
                low: RPC_VERSION,
                high: RPC_VERSION,
            });
        }
        let [Some(program), Some(version), Some(procedure)] = [(); 3].map(|()| input.word()) else {
            return Err(Status::GarbageArguments);
        };
        let credential = Auth::decode(&mut input).filter(|_| skip_verifier(&mut input).is_some());
        let credential = credential.ok_or(Status::AuthError(AUTH_BADCRED))?;
        Ok((
            Self {
                program,
                version,
                procedure,
                credential,
            },
            input.rest(),
        ))
    }
}

fn skip_verifier(input: &mut Reader<'_>) -> Option<()> {
    input.skip(4)?.item(MAX_AUTH).map(drop)
}

/// What a reply's header says.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
#[expect(missing_docs, reason = "each one's message says it")]
pub enum Status {
    #[error("the procedure ran, and its results follow")]
    Success,
    #[error("the server does not have that program")]
    ProgramUnavailable,
    #[error("the server has only versions {low} to {high} of that program")]
    ProgramMismatch { low: u32, high: u32 },
    #[error("the program does not have that procedure")]
    ProcedureUnavailable,
    #[error("the server could not decode the arguments")]
    GarbageArguments,
    #[error("the server failed, as for lack of memory")]
    SystemError,
    #[error("the server speaks only versions {low} to {high} of ONC RPC")]
    RpcMismatch { low: u32, high: u32 },
    #[error("the server refused the credential, with reason {0}")]
    AuthError(u32),
}

impl Status {
    /// Appends the header of a reply, with AUTH_NONE as its verifier. After a success, its results go next.
    pub fn encode(self, xid: u32, out: &mut Vec<u8>) {
        let (outcome, words): (_, &[u32]) = match self {
            Self::Success => (ACCEPTED, &[0]),
            Self::ProgramUnavailable => (ACCEPTED, &[1]),
            Self::ProgramMismatch { low, high } => (ACCEPTED, &[2, low, high]),
            Self::ProcedureUnavailable => (ACCEPTED, &[3]),
            Self::GarbageArguments => (ACCEPTED, &[4]),
            Self::SystemError => (ACCEPTED, &[5]),
            Self::RpcMismatch { low, high } => (DENIED, &[0, low, high]),
            Self::AuthError(reason) => (DENIED, &[1, reason]),
        };
        put_words(out, &[xid, REPLY, outcome]);
        if outcome == ACCEPTED {
            put_words(out, &[AUTH_NONE, 0]);
        }
        put_words(out, words);
    }

    /// A whole reply that has no results.
    pub(crate) fn to_reply(self, xid: u32) -> Vec<u8> {
        let mut reply = Vec::new();
        self.encode(xid, &mut reply);
        reply
    }

    /// Reads a reply, and returns its status and what follows.
    ///
    /// # Errors
    ///
    /// The header is cut short, or is not a reply's.
    pub fn decode(reply: &[u8]) -> Result<(Self, &[u8]), Error> {
        let mut input = Reader::new(reply);
        let status = Self::read(&mut input)
            .ok_or_else(|| Error::protocol("its reply's header cannot be read"))?;
        Ok((status, input.rest()))
    }

    pub(crate) fn read(input: &mut Reader<'_>) -> Option<Self> {
        let outcome = input
            .skip(4)?
            .word()
            .filter(|&kind| kind == REPLY)
            .and_then(|_| input.word())?;
        if outcome == ACCEPTED {
            skip_verifier(input)?;
        }
        Some(match (outcome, input.word()?) {
            (ACCEPTED, 0) => Self::Success,
            (ACCEPTED, 1) => Self::ProgramUnavailable,
            (ACCEPTED, 2) => Self::ProgramMismatch {
                low: input.word()?,
                high: input.word()?,
            },
            (ACCEPTED, 3) => Self::ProcedureUnavailable,
            (ACCEPTED, 4) => Self::GarbageArguments,
            (ACCEPTED, 5) => Self::SystemError,
            (DENIED, 0) => Self::RpcMismatch {
                low: input.word()?,
                high: input.word()?,
            },
            (DENIED, 1) => Self::AuthError(input.word()?),
            _ => return None,
        })
    }
}

impl From<Status> for Error {
    fn from(status: Status) -> Self {
        Self::new(ErrorKind::Status(status), status)
    }
}

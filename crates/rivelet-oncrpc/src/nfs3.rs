//! What NFS version 3 may place directly (RFC 8267 §4), and how large its replies can be.
//!
//! Any other message, and one that does not decode, is left as it is.

use rivelet_core::Buffer;

use crate::rpc::MAX_REPLY_HEADER;
use crate::xdr::{Reader, word_at};
use crate::{Auth, CallHeader, Message, Request, Status};

/// NFS's program number.
pub const PROGRAM: u32 = 100_003;
/// The version.
pub const VERSION: u32 = 3;
/// The port of NFS over RDMA.
pub const RDMA_PORT: u16 = 20_049;

const READLINK: u32 = 5;
const READ: u32 = 6;
const WRITE: u32 = 7;
const SYMLINK: u32 = 10;
const READDIR: u32 = 16;
const READDIRPLUS: u32 = 17;

const MAX_HANDLE: usize = 64;
const ATTRIBUTES: usize = 84;
/// NFSv3 sets no limit on a path. This is Linux's.
const MAX_PATH: usize = 4096;
/// The most of a READ or READLINK reply around its data, and of a directory's around its count.
const AROUND_RESULT: usize = MAX_REPLY_HEADER + ATTRIBUTES + 24;

const RPCSEC_GSS: u32 = 6;
/// The place of the service in its credential, and the service that leaves arguments bare (RFC 2203 §5).
const GSS_SERVICE_AT: usize = 12;
const GSS_SERVICE_NONE: u32 = 1;

/// The procedure, and a reader that stands at the arguments.
fn open(call: &[u8]) -> Option<(u32, Reader<'_>)> {
    let (header, arguments) = CallHeader::decode(call).ok()?;
    let is_wrapped = matches!(&header.credential, Auth::Other { flavor: RPCSEC_GSS, body } if word_at(body, GSS_SERVICE_AT) != Some(GSS_SERVICE_NONE));
    let mut input = Reader::new(call);
    input.skip(call.len() - arguments.len())?;
    ((header.program, header.version) == (PROGRAM, VERSION) && !is_wrapped)
        .then_some((header.procedure, input))
}

enum Marking {
    Argument(std::ops::Range<usize>),
    Result(usize, crate::message::Locate),
    Listing(usize),
}

fn marking(call: &[u8]) -> Option<Marking> {
    let (procedure, mut input) = open(call)?;
    input.item(MAX_HANDLE)?;
    Some(match procedure {
        READLINK => Marking::Result(MAX_PATH, link_text),
        READ => Marking::Result(input.skip(8)?.word()? as usize, file_data),
        WRITE => Marking::Argument(input.skip(16)?.item(usize::MAX)?),
        SYMLINK => {
            input.item(usize::MAX)?;
            // The mode, user, group and size, each if present; and two times, each if the client's.
            for (present, len) in [(1, 4), (1, 4), (1, 4), (1, 8), (2, 8), (2, 8)] {
                input.skip_if(present, len)?;
            }
            Marking::Argument(input.item(usize::MAX)?)
        }
        READDIR => Marking::Listing(input.skip(16)?.word()? as usize),
        READDIRPLUS => Marking::Listing(input.skip(20)?.word()? as usize),
        _ => return None,
    })
}

/// Where an item begins that comes `gap` bytes after the attributes of a reply that says NFS3_OK.
fn after_attributes(reply: &[u8], gap: usize) -> Option<usize> {
    let mut input = Reader::new(reply);
    (Status::read(&mut input)? == Status::Success && input.word()? == 0).then_some(())?;
    Some(input.skip_if(1, ATTRIBUTES)?.skip(gap + 4)?.position())
}

fn link_text(reply: &[u8]) -> Option<usize> {
    after_attributes(reply, 0)
}

fn file_data(reply: &[u8]) -> Option<usize> {
    after_attributes(reply, 8)
}

/// Marks the data of a WRITE and the path of a SYMLINK, and makes room for the reply of a READ, a
/// READLINK or a directory's listing.
pub fn mark_call(request: Request) -> Request {
    match marking(request.bytes()) {
        Some(Marking::Argument(item)) => request.direct(item),
        Some(Marking::Result(most, locate)) => {
            request.direct_result(most, locate).max_reply(AROUND_RESULT)
        }
        Some(Marking::Listing(most)) => request.max_reply(most.saturating_add(AROUND_RESULT)),
        None => request,
    }
}

/// Marks the data in the `reply` to a READ, and the path in that to a READLINK.
pub fn mark_reply(call: &[u8], reply: impl Into<Buffer>) -> Message {
    let reply = Message::from(reply);
    let find = || {
        let Marking::Result(_, locate) = marking(call)? else {
            return None;
        };
        Reader::new(&reply.bytes)
            .skip(locate(&reply.bytes)? - 4)?
            .item(usize::MAX)
    };
    find().into_iter().fold(reply, Message::direct)
}

#[cfg(test)]
mod tests {
    use nfs3_types::nfs3::{
        Nfs3Option, Nfs3Result, READ3args, READ3res, READ3resok, READDIRPLUS3args, SYMLINK3args,
        WRITE3args, diropargs3, fattr3, nfs_fh3, nfstime3, sattr3, set_atime, symlinkdata3,
    };
    use nfs3_types::xdr_codec::{Opaque, Pack, Unpack};

    use super::*;

    fn call(procedure: u32, arguments: &impl Pack) -> Request {
        let mut packed = Vec::new();
        arguments.pack(&mut packed).unwrap();
        Request::encode(1, &CallHeader::new(PROGRAM, VERSION, procedure), &packed).unwrap()
    }

    fn marked(message: &Message) -> Vec<&[u8]> {
        message.check().unwrap();
        message
            .items
            .iter()
            .map(|item| &message.bytes[item.clone()])
            .collect()
    }

    fn handle() -> nfs_fh3 {
        nfs_fh3 {
            data: Opaque::borrowed(b"fh of 7"),
        }
    }

    #[test]
    fn arguments_are_found_where_another_codec_put_them() {
        let write = call(
            WRITE,
            &WRITE3args {
                file: handle(),
                offset: 1,
                count: 5,
                stable: Default::default(),
                data: Opaque::borrowed(b"hello"),
            },
        );
        let attributes = sattr3 {
            size: Nfs3Option::Some(9),
            atime: set_atime::SET_TO_CLIENT_TIME(nfstime3::default()),
            ..Default::default()
        };
        let symlink = SYMLINK3args {
            where_: diropargs3 {
                dir: handle(),
                name: b"name"[..].into(),
            },
            symlink: symlinkdata3 {
                symlink_attributes: attributes,
                symlink_data: b"../target"[..].into(),
            },
        };
        for (whole, item) in [
            (write, &b"hello"[..]),
            (call(SYMLINK, &symlink), b"../target"),
        ] {
            for len in 4..whole.bytes().len() {
                assert!(
                    mark_call(Request::new(&whole.bytes()[..len]))
                        .message
                        .items
                        .is_empty()
                );
            }
            assert_eq!(marked(&mark_call(whole).message), [item]);
        }
    }

    #[test]
    fn replies_get_room_and_only_a_successful_read_is_marked() {
        let listing = READDIRPLUS3args {
            dir: handle(),
            cookie: 0,
            cookieverf: Default::default(),
            dircount: 1,
            maxcount: 30_000,
        };
        assert_eq!(mark_call(call(READDIRPLUS, &listing)).max_reply, 30_532);
        let read = mark_call(call(
            READ,
            &READ3args {
                file: handle(),
                offset: 0,
                count: 9000,
            },
        ));
        assert_eq!(read.results[0].0, 9000);

        let reply = |result: READ3res<'_>| {
            let mut bytes = Status::Success.to_reply(1);
            result.pack(&mut bytes).unwrap();
            mark_reply(read.bytes(), bytes)
        };
        let attributes = fattr3::unpack(&mut &[&[0, 0, 0, 1][..], &[0; 80]].concat()[..])
            .unwrap()
            .0;
        for file_attributes in [Nfs3Option::None, Nfs3Option::Some(attributes)] {
            let data = Opaque::borrowed(b"abc");
            assert_eq!(
                marked(&reply(Nfs3Result::Ok(READ3resok {
                    file_attributes,
                    count: 3,
                    eof: true,
                    data
                }))),
                [b"abc"]
            );
        }
        assert!(
            reply(Nfs3Result::Err((
                nfs3_types::nfs3::nfsstat3::NFS3ERR_IO,
                Default::default()
            )))
            .items
            .is_empty()
        );
    }
}

//! An ordinary tonic service, which knows nothing of rivelet.

use futures_util::stream::{self, BoxStream};
use futures_util::{StreamExt, TryStreamExt};
use tonic::{Request, Response, Result, Streaming};

pub(crate) use self::generated::greeter_client::GreeterClient;
pub(crate) use self::generated::greeter_server::{Greeter, GreeterServer};
pub(crate) use self::generated::{Greeting, Guest};

// `tests/generated.rs` keeps it in step with `greeter.proto`.
#[allow(unreachable_pub)]
mod generated {
    include!("greeter.rs");
}

type Greetings = BoxStream<'static, Result<Greeting>>;

pub(crate) fn guest(name: &str) -> Guest {
    Guest { name: name.into() }
}

fn greeting(name: &str) -> Greeting {
    Greeting {
        text: format!("Welcome, {name}"),
    }
}

pub(crate) struct Host;

#[tonic::async_trait]
impl Greeter for Host {
    type GreetRepeatedlyStream = Greetings;
    type GreetEachStream = Greetings;

    async fn greet(&self, request: Request<Guest>) -> Result<Response<Greeting>> {
        Ok(greeting(&request.get_ref().name).into())
    }

    /// Goes on until the caller hangs up.
    async fn greet_repeatedly(&self, request: Request<Guest>) -> Result<Response<Greetings>> {
        let greeting = greeting(&request.get_ref().name);
        Ok(stream::repeat(Ok(greeting)).boxed().into())
    }

    async fn greet_together(
        &self,
        request: Request<Streaming<Guest>>,
    ) -> Result<Response<Greeting>> {
        let names = request.into_inner().map_ok(|guest| guest.name);
        Ok(greeting(&names.try_collect::<Vec<_>>().await?.join(" and ")).into())
    }

    async fn greet_each(&self, request: Request<Streaming<Guest>>) -> Result<Response<Greetings>> {
        let greetings = request.into_inner().map_ok(|guest| greeting(&guest.name));
        Ok(greetings.boxed().into())
    }
}

//! One fred client, used as one connection.

use std::pin::pin;
use std::time::Duration;

use async_compat::CompatExt;
use bytes::Bytes;
use dlock_core::backend::{Channel, Command, Connection, Event, Events, TCP_KEEPALIVE, Value};
use dlock_core::error::{Cause, Reason};
use dlock_core::{Error, Result, Runtime};
use fred::clients::Client;
use fred::error::ErrorKind;
use fred::interfaces::{ClientLike, EventInterface, PubsubInterface};
use fred::socket2::TcpKeepalive;
use fred::types::config::{Config, ConnectionConfig, PerformanceConfig, TcpConfig};
use fred::types::{ClusterHash, CustomCommand, Message, Resp3Frame};
use futures::FutureExt;
use futures::channel::oneshot;
use futures::future::{BoxFuture, Either, Shared, join, select};
use tokio::sync::broadcast::{Receiver, error::RecvError};
use tokio::task::AbortHandle;

/// Messages beyond this in one burst are lost, and their waiters fall back on polling.
const MESSAGE_BURST: usize = 1024;

pub(crate) struct Single {
    client: Client,
    /// Once the router task has ended, fred leaves requests unanswered for ever.
    ended: Shared<oneshot::Receiver<()>>,
    _router: AbortOnDrop,
}

/// fred keeps its socket open after the last handle is dropped.
struct AbortOnDrop(AbortHandle);

impl Drop for AbortOnDrop {
    fn drop(&mut self) {
        self.0.abort();
    }
}

pub(crate) async fn open(config: Config, runtime: &dyn Runtime, events: Events) -> Result<Single> {
    let performance =
        PerformanceConfig { broadcast_channel_capacity: MESSAGE_BURST, ..Default::default() };
    let connection = ConnectionConfig {
        // Zero turns these off. The core has the timeouts.
        connection_timeout: Duration::ZERO,
        internal_command_timeout: Duration::ZERO,
        max_command_attempts: 1,
        disable_cluster_health_check: true,
        tcp: TcpConfig {
            nodelay: Some(true),
            keepalive: Some(TcpKeepalive::new().with_time(TCP_KEEPALIVE)),
            ..Default::default()
        },
        ..Default::default()
    };
    let client = Client::new(config, Some(performance), Some(connection), None);
    // Only the router task needs tokio. Outside it, `compat` lends a thread that has it.
    let start = async {
        let task = client.connect();
        (AbortOnDrop(task.abort_handle()), task)
    };
    let (connected, (router, task)) = join(client.wait_for_connect(), start.compat()).await;
    connected.map_err(to_error)?;

    let (messages, (is_running, ended)) = (client.message_rx(), oneshot::channel());
    runtime.spawn(Box::pin(async move {
        select(task, pin!(forward(messages, &events))).await;
        drop(is_running);
        events(Event::Closed);
    }));
    Ok(Single { client, ended: ended.shared(), _router: router })
}

async fn forward(mut messages: Receiver<Message>, events: &Events) {
    loop {
        match messages.recv().await {
            Ok(Message { channel, value, .. }) => {
                events(Event::Message {
                    channel: &channel,
                    payload: value.as_bytes().unwrap_or_default(),
                });
            }
            Err(RecvError::Lagged(_)) => {}
            Err(RecvError::Closed) => return,
        }
    }
}

impl Single {
    fn run<T, F>(&self, request: impl FnOnce(Client) -> F) -> BoxFuture<'static, Result<T>>
    where
        F: Future<Output = Result<T, fred::error::Error>> + Send + 'static,
    {
        let (request, ended) = (request(self.client.clone()), self.ended.clone());
        async move {
            match select(pin!(request), ended).await {
                Either::Left((result, _)) => result.map_err(to_error),
                Either::Right(_) => Err(Error::Unreachable(Cause::new(
                    Reason::Connection,
                    "the connection has closed",
                ))),
            }
        }
        .boxed()
    }
}

impl Connection for Single {
    fn send(&self, commands: &[Command]) -> BoxFuture<'static, Result<Vec<Value>>> {
        let mut commands: Vec<_> = commands.iter().map(to_custom).collect();
        self.run(|client| async move {
            if commands.len() == 1 {
                let (command, arguments) = commands.remove(0);
                return Ok(vec![to_value(client.custom_raw(command, arguments).await?)]);
            }
            let pipeline = client.pipeline();
            for (command, arguments) in commands {
                pipeline.custom_raw(command, arguments).await?;
            }
            pipeline.try_all::<fred::types::Value>().await.into_iter().map(from_pipelined).collect()
        })
    }

    fn subscribe(&self, channel: &Channel) -> BoxFuture<'static, Result<()>> {
        let Channel { name, sharded } = channel.clone();
        self.run(|client| async move {
            if sharded {
                return client.ssubscribe(name).await;
            }
            // This returns before the server has confirmed it, and a refusal goes to the next command.
            client.subscribe(name).await?;
            client.ping(None).await
        })
    }

    fn unsubscribe(&self, channel: &Channel) -> BoxFuture<'static, Result<()>> {
        let Channel { name, sharded } = channel.clone();
        self.run(|client| async move {
            if sharded { client.sunsubscribe(name).await } else { client.unsubscribe(name).await }
        })
    }
}

fn to_custom(command: &Command) -> (CustomCommand, Vec<Bytes>) {
    let mut all = Vec::with_capacity(command.argument_bytes());
    command.arguments().for_each(|argument| all.extend_from_slice(argument));
    let mut all = Bytes::from(all);
    let arguments = command.arguments().map(|argument| all.split_to(argument.len())).collect();
    (CustomCommand::new_static(command.name(), ClusterHash::Random, false), arguments)
}

fn to_value(frame: Resp3Frame) -> Value {
    match frame {
        Resp3Frame::SimpleError { data, .. } => Value::Error(data.to_string()),
        Resp3Frame::BlobError { data, .. } => Value::Error(String::from_utf8_lossy(&data).into()),
        Resp3Frame::Number { data, .. } => Value::Int(data),
        Resp3Frame::Array { data, .. } => Value::Array(data.into_iter().map(to_value).collect()),
        frame => frame.try_into().map_or(Value::Nil, from_value),
    }
}

/// A pipeline reports a server's error reply and a broken connection in the same way.
fn from_pipelined(
    reply: Result<fred::types::Value, fred::error::Error>,
) -> Result<Value, fred::error::Error> {
    match reply {
        Err(error) if is_reply(&error) => Ok(Value::Error(error.details().into())),
        reply => reply.map(from_value),
    }
}

fn from_value(value: fred::types::Value) -> Value {
    use fred::types::Value as Fred;
    match value {
        Fred::Null => Value::Nil,
        Fred::Integer(number) => Value::Int(number),
        Fred::Boolean(is_true) => Value::Int(is_true.into()),
        Fred::Array(items) => Value::Array(items.into_iter().map(from_value).collect()),
        Fred::Map(map) => {
            let pair = |(key, value): (fred::types::Key, _)| {
                [Value::Bytes(key.as_bytes().into()), from_value(value)]
            };
            Value::Array(map.inner().into_iter().flat_map(pair).collect())
        }
        text => text.into_owned_bytes().map_or(Value::Nil, Value::Bytes),
    }
}

/// A server's errors start with a code in capitals, and fred's own with a sentence.
fn is_reply(error: &fred::error::Error) -> bool {
    let code = error.details().split(' ').next().unwrap_or_default();
    !matches!(error.kind(), ErrorKind::IO | ErrorKind::Canceled)
        && code.len() > 2
        && code.bytes().all(|letter| letter.is_ascii_uppercase() || letter == b'_')
}

fn to_error(error: fred::error::Error) -> Error {
    if is_reply(&error) {
        dlock_core::backend::server_error(error.details())
    } else {
        dlock_core::backend::connection_error(error)
    }
}

//! Commands and replies, in redis-rs's types.

use dlock_core::Result;
use dlock_core::backend::{Channel, Command, Connection, Value};
use futures::FutureExt;
use futures::future::{BoxFuture, RemoteHandle};
use redis::aio::MultiplexedConnection;
use redis::{Cmd, Pipeline};

use crate::to_error;

pub(crate) struct Multiplexed {
    pub(crate) connection: MultiplexedConnection,
    /// Ends the connection's task, unless redis-rs has spawned that and ends it itself.
    pub(crate) _task: Option<RemoteHandle<()>>,
}

impl Multiplexed {
    /// Sends commands that have one reply between them.
    fn expect_one(&self, pipeline: Pipeline) -> BoxFuture<'static, Result<()>> {
        let mut connection = self.connection.clone();
        async move {
            let replies =
                connection.send_packed_commands(&pipeline, 0, 1).await.map_err(to_error)?;
            match replies.into_iter().next().map(to_value) {
                Some(Value::Error(text)) => Err(dlock_core::backend::server_error(&text)),
                _ => Ok(()),
            }
        }
        .boxed()
    }
}

impl Connection for Multiplexed {
    fn send(&self, commands: &[Command]) -> BoxFuture<'static, Result<Vec<Value>>> {
        let (mut connection, count) = (self.connection.clone(), commands.len());
        let mut pipeline = Pipeline::with_capacity(count);
        for command in commands {
            let (name, arguments) = (command.name(), command.arguments());
            let mut cmd =
                Cmd::with_capacity(1 + arguments.len(), name.len() + command.argument_bytes());
            arguments.fold(cmd.arg(name), Cmd::arg);
            pipeline.add_command(cmd);
        }
        async move {
            let replies =
                connection.send_packed_commands(&pipeline, 0, count).await.map_err(to_error)?;
            Ok(replies.into_iter().map(to_value).collect())
        }
        .boxed()
    }

    fn subscribe(&self, channel: &Channel) -> BoxFuture<'static, Result<()>> {
        let mut pipeline = Pipeline::new();
        pipeline.cmd(if channel.sharded { "SSUBSCRIBE" } else { "SUBSCRIBE" }).arg(&channel.name);
        self.expect_one(pipeline)
    }

    fn unsubscribe(&self, channel: &Channel) -> BoxFuture<'static, Result<()>> {
        let mut pipeline = Pipeline::new();
        if channel.sharded {
            // redis-rs does not count the confirmation of this as a reply, so a PING stands in.
            pipeline.cmd("SUNSUBSCRIBE").arg(&channel.name).cmd("PING");
        } else {
            pipeline.cmd("UNSUBSCRIBE").arg(&channel.name);
        }
        self.expect_one(pipeline)
    }
}

fn to_value(value: redis::Value) -> Value {
    use redis::Value as Redis;
    match value {
        Redis::Int(number) => Value::Int(number),
        Redis::Boolean(is_true) => Value::Int(is_true.into()),
        Redis::BulkString(bytes) => Value::Bytes(bytes),
        Redis::Okay => Value::Bytes("OK".into()),
        Redis::Double(number) => Value::Bytes(number.to_string().into()),
        Redis::SimpleString(text) | Redis::VerbatimString { text, .. } => Value::Bytes(text.into()),
        Redis::Array(items) | Redis::Set(items) => {
            Value::Array(items.into_iter().map(to_value).collect())
        }
        Redis::Map(pairs) => {
            Value::Array(pairs.into_iter().flat_map(<[_; 2]>::from).map(to_value).collect())
        }
        Redis::Attribute { data, .. } => to_value(*data),
        Redis::ServerError(error) => Value::Error(match error.details() {
            Some(details) => format!("{} {details}", error.code()),
            None => error.code().into(),
        }),
        _ => Value::Nil,
    }
}

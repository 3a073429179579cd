//! A command's reply. Unlike a [`Value`], it tells a status from a string, as Lua does.

use dlock_core::Value;

pub(super) enum Reply {
    Nil,
    Int(i64),
    Bytes(Vec<u8>),
    Status(Vec<u8>),
    Array(Vec<Reply>),
    Error(String),
}

/// `Err` is the text of an error reply.
pub(super) type Result<T = Reply> = std::result::Result<T, String>;

impl Reply {
    pub(super) fn ok() -> Self {
        Self::Status("OK".into())
    }

    pub(super) fn count(count: usize) -> Self {
        Self::Int(count as i64)
    }

    pub(super) fn text(text: impl ToString) -> Self {
        Self::Bytes(text.to_string().into())
    }

    pub(super) fn or_nil(bytes: Option<&Vec<u8>>) -> Self {
        bytes.cloned().map_or(Self::Nil, Self::Bytes)
    }
}

impl From<Reply> for Value {
    fn from(reply: Reply) -> Self {
        match reply {
            Reply::Nil => Self::Nil,
            Reply::Int(number) => Self::Int(number),
            Reply::Bytes(bytes) | Reply::Status(bytes) => Self::Bytes(bytes),
            Reply::Array(items) => Self::Array(items.into_iter().map(Into::into).collect()),
            Reply::Error(text) => Self::Error(text),
        }
    }
}

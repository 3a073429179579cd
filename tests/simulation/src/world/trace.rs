//! Prints what every client sends and gets, for when a timeline is not enough.

use dlock::Value;

use super::{ConnectionId, World};

impl World {
    pub(super) fn trace(&self, id: ConnectionId, words: &[&[u8]], reply: &Value) {
        let Some(connection) = self.network.connections.get(&id).filter(|_| self.is_traced) else {
            return;
        };
        let words = words.iter().map(|word| shorten(word)).collect::<Vec<_>>().join(" ");
        let (time, client, server) =
            (self.now.0 as f64 / 1e6, connection.client, connection.server);
        println!("{time:.4} {client}>{server} #{id} {words} => {}", describe(reply));
    }
}

fn describe(value: &Value) -> String {
    match value {
        Value::Bytes(bytes) => shorten(bytes),
        Value::Array(items) => {
            format!("[{}]", items.iter().map(describe).collect::<Vec<_>>().join(" "))
        }
        other => format!("{other:?}"),
    }
}

/// Packed numbers become hex, and text stays text.
fn shorten(bytes: &[u8]) -> String {
    let bytes = &bytes[..bytes.len().min(if bytes.starts_with(b"{") { 1000 } else { 120 })];
    match str::from_utf8(bytes) {
        Ok(text) if !text.contains('\0') => text.replace(['\r', '\n'], " "),
        _ => bytes.iter().map(|byte| format!("{byte:02x}")).collect(),
    }
}

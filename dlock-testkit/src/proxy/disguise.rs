//! What makes a real server pass for a hosted one.

use std::str;

use super::{Proxy, Request};
use crate::topology::slots::slot_of;

#[derive(Default)]
pub(super) struct Disguise {
    hidden_fields: Vec<String>,
    hidden_commands: Vec<String>,
    refuses_cross_slot: bool,
    most_arguments: Option<usize>,
}

impl Proxy {
    /// Leaves the fields with these names out of `INFO` from now on.
    pub fn hide_info_fields(&self, fields: &[&str]) {
        self.state.lock().disguise.hidden_fields.extend(fields.iter().map(|it| format!("{it}:")));
    }

    /// Answers this command from now on as a server does that does not have it.
    pub fn hide_command(&self, command: &str) {
        self.state.lock().disguise.hidden_commands.push(command.to_ascii_uppercase());
    }

    /// Refuses script calls with keys of several slots from now on, as a proxy does that shards.
    pub fn refuse_cross_slot(&self) {
        self.state.lock().disguise.refuses_cross_slot = true;
    }

    /// Refuses commands with more than `most` arguments from now on.
    pub fn limit_arguments(&self, most: usize) {
        self.state.lock().disguise.most_arguments = Some(most);
    }
}

impl Disguise {
    /// The error that answers `request` in the server's place.
    pub fn refusal(&self, request: &Request) -> Option<&'static str> {
        if self.hidden_commands.iter().any(|name| name == request.name()) {
            Some("-ERR unknown command\r\n")
        } else if self.most_arguments.is_some_and(|most| request.arguments().count() > most) {
            Some("-ERR too many arguments\r\n")
        } else if self.refuses_cross_slot && request.is_script() && crosses_slots(request) {
            Some("-CROSSSLOT Keys in request don't hash to the same slot\r\n")
        } else {
            None
        }
    }

    pub fn censors(&self, request: &Request) -> bool {
        !self.hidden_fields.is_empty() && request.name() == "INFO"
    }

    /// A reply to `INFO`, without the hidden fields.
    pub fn censor(&self, frame: &[u8]) -> Vec<u8> {
        let parts =
            str::from_utf8(frame).ok().and_then(|it| it.strip_suffix("\r\n")?.split_once("\r\n"));
        let Some((header, text)) = parts else { return frame.to_vec() };
        let is_shown =
            |line: &&str| !self.hidden_fields.iter().any(|field| line.starts_with(field));
        let text: String = text.split_inclusive('\n').filter(is_shown).collect();
        format!("{}{}\r\n{text}\r\n", &header[..1], text.len()).into_bytes()
    }
}

fn crosses_slots(script_call: &Request) -> bool {
    let mut arguments = script_call.arguments().skip(1);
    let keys = arguments.next().and_then(|count| str::from_utf8(count).ok()?.parse().ok());
    let mut slots = arguments.take(keys.unwrap_or(0)).map(slot_of);
    slots.next().is_some_and(|first| slots.any(|slot| slot != first))
}

//! Writing other people's text to a terminal or a pipe.

use std::borrow::Cow;
use std::io::{self, BufWriter, Write};

use anyhow::Context;
use serde::Serialize;

/// Whether a character could move the cursor, reorder a line, or hide in it.
fn is_deceptive(character: char) -> bool {
    character.is_control()
        || matches!(
            character,
            '\u{61c}' | '\u{200b}' | '\u{200e}' | '\u{200f}' | '\u{2028}'..='\u{202e}'
                | '\u{2060}'..='\u{206f}' | '\u{feff}'
        )
}

/// Spells out deceptive characters, as in `\n` and `\u{202e}`.
pub fn escape(text: &str) -> Cow<'_, str> {
    replace_deceptive(text, |character| character.escape_default().to_string())
}

/// One line of JSON that reads back exactly, and is as safe on a terminal as a table.
pub fn json(value: &impl Serialize) -> io::Result<String> {
    let json = serde_json::to_string(value)?;
    Ok(replace_deceptive(&json, |character| format!("\\u{:04x}", character as u32)).into_owned())
}

fn replace_deceptive(text: &str, spell: impl Fn(char) -> String) -> Cow<'_, str> {
    if !text.contains(is_deceptive) {
        return text.into();
    }
    let spelt = text.chars().map(|it| if is_deceptive(it) { spell(it) } else { it.into() });
    spelt.collect::<String>().into()
}

/// Writes to standard output. A reader that has seen enough, as `head` does, is no error.
pub fn print(write: impl FnOnce(&mut dyn Write) -> io::Result<()>) -> anyhow::Result<()> {
    let mut output = BufWriter::new(io::stdout().lock());
    match write(&mut output).and_then(|()| output.flush()) {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
        written => written.context("cannot write the output"),
    }
}

/// Aligns rows of escaped cells under a header. With no rows it writes nothing.
pub fn write_table(
    output: &mut dyn Write,
    header: &[&str],
    rows: impl IntoIterator<Item = Vec<String>>,
) -> io::Result<()> {
    let mut table = tabwriter::TabWriter::new(output);
    for (index, row) in rows.into_iter().enumerate() {
        if index == 0 {
            writeln!(table, "{}", header.join("\t"))?;
        }
        let cells: Vec<_> = row.iter().map(|cell| escape(cell)).collect();
        writeln!(table, "{}", cells.join("\t"))?;
    }
    table.flush()
}

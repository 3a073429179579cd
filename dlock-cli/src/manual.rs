//! `dlock completions` and `dlock man`

use std::fs;
use std::path::Path;

use anyhow::Context;

use crate::arguments::Arguments;
use crate::{exit, text};

pub fn print_completions(shell: clap_complete::Shell) -> anyhow::Result<u8> {
    // The generator panics if it cannot write, so it gets a buffer.
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Arguments::definition(), "dlock", &mut script);
    text::print(|output| output.write_all(&script))?;
    Ok(exit::SUCCESS)
}

pub fn write_pages(directory: Option<&Path>) -> anyhow::Result<u8> {
    let command = Arguments::definition();
    match directory {
        None => text::print(|output| clap_mangen::Man::new(command).render(output))?,
        Some(directory) => fs::create_dir_all(directory)
            .and_then(|()| clap_mangen::generate_to(command, directory))
            .with_context(|| format!("cannot write to {}", directory.display()))?,
    }
    Ok(exit::SUCCESS)
}

//! `cargo xtask lint`

use xshell::{Shell, cmd};

pub fn run(shell: &Shell) -> anyhow::Result<()> {
    cmd!(shell, "cargo fmt --all --check").run()?;
    cmd!(shell, "cargo clippy --workspace --all-targets --all-features -- -D warnings").run()?;
    cmd!(shell, "cargo doc --workspace --lib --all-features --no-deps")
        .env("RUSTDOCFLAGS", "-D warnings")
        .run()?;
    // Each script only exists once the core has put it together from its parts.
    let luacheck = "every_script_passes_luacheck";
    cmd!(shell, "cargo test --quiet --workspace --all-features --lib -- --ignored {luacheck}")
        .run()?;
    Ok(())
}

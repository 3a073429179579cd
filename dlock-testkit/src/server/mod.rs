//! One server process.

mod binary;
mod builder;
mod port;

use std::{
    env,
    fmt::Display,
    fs::{self, File},
    os::unix::process::CommandExt,
    path::{Path, PathBuf},
    process::{Command, Stdio},
    time::Duration,
};

use parking_lot::Mutex;
use redis::{Connection, FromRedisValue, InfoDict, IntoConnectionInfo, RedisConnectionInfo};
use tempfile::TempDir;

pub use binary::{Binary, Version};
pub use builder::ServerBuilder;
pub(crate) use builder::quoted;
use port::Port;

use crate::{
    Error, Result,
    process::Process,
    wait::{PATIENCE, wait_for},
};

/// dlock sees this name in `INFO`, and spares a server that cannot have had locks before its first pause.
const FIRST_CONFIG_FILE: &str = "dlock-first-run.conf";
const CONFIG_FILE: &str = "server.conf";
const LOG_FILE: &str = "server.log";
const SOCKET_FILE: &str = "server.sock";
const DATA_FILES: [&str; 3] = ["dump.rdb", "appendonly.aof", "appendonlydir"];
const QUERY_TIMEOUT: Duration = Duration::from_secs(10);
/// The path of a unix socket must fit in about 100 bytes.
const LONGEST_TEMP_DIR: usize = 70;

/// A real server on a free loopback port, with a temporary directory of its own.
///
/// It stops when it is dropped or this process dies, even while paused. Two handles are equal if
/// they are the same server.
#[derive(Debug)]
pub struct Server {
    // First, so that it stops before its port and directory are given up.
    process: Mutex<Process>,
    port: Port,
    directory: TempDir,
    binary: Binary,
    settings: ServerBuilder,
}

impl Server {
    /// Starts a server with default settings and no persistence, and returns once it answers.
    pub fn start() -> Result<Self> {
        Self::builder().start()
    }

    /// Settings for a server that is not the default one.
    pub fn builder() -> ServerBuilder {
        ServerBuilder::default()
    }

    fn launch(settings: &ServerBuilder, binary: &Binary) -> Result<Self> {
        let port = Port::claim()?;
        let parent = Some(env::temp_dir()).filter(|dir| dir.as_os_str().len() <= LONGEST_TEMP_DIR);
        let directory = TempDir::with_prefix_in("dlock-", parent.unwrap_or_else(|| "/tmp".into()))?;
        let home = directory.path();
        let config = settings.config_file(binary, port.number, home, &home.join(SOCKET_FILE));
        fs::write(home.join(FIRST_CONFIG_FILE), config)?;
        let process = spawn(binary, settings, port.number, home, FIRST_CONFIG_FILE)?.into();
        let server =
            Self { process, port, directory, binary: binary.clone(), settings: settings.clone() };
        server.wait_until_answering()?;
        Ok(server)
    }

    /// Asks over the socket in our own directory, so no other server can be the one that answers.
    fn wait_until_answering(&self) -> Result<()> {
        wait_for("the server to answer", PATIENCE, || {
            if !self.process.lock().is_alive() {
                return Ok(Some(Err(Error::Exited { log: self.log()? })));
            }
            match self.query::<()>(&["PING"]) {
                // A refusal is an answer too: the configuration may forbid PING.
                Err(Error::Redis(error)) if error.code().is_some_and(|code| code != "LOADING") => {}
                outcome => outcome?,
            }
            Ok(Some(Ok(())))
        })?
    }

    /// The URL for clients, with the password if there is one.
    pub fn url(&self) -> String {
        match self.settings.unix_socket {
            true => self.settings.unix_url(&self.socket_path()),
            false => self.settings.url("", self.port()),
        }
    }

    /// The TCP port on 127.0.0.1. It stays the same across restarts.
    pub fn port(&self) -> u16 {
        self.port.number
    }

    /// The port of the Cluster bus, if the server is a Cluster node.
    pub fn bus_port(&self) -> u16 {
        self.port.bus()
    }

    /// The unix socket, which every server has.
    pub fn socket_path(&self) -> PathBuf {
        self.directory.path().join(SOCKET_FILE)
    }

    /// The id of the latest process.
    pub fn pid(&self) -> u32 {
        self.process.lock().child.id()
    }

    /// The program that runs.
    pub fn binary(&self) -> &Binary {
        &self.binary
    }

    /// The program's version.
    pub fn version(&self) -> Version {
        self.binary.version()
    }

    /// All that the server has printed, across restarts.
    pub fn log(&self) -> Result<String> {
        Ok(String::from_utf8_lossy(&fs::read(self.directory.path().join(LOG_FILE))?).into_owned())
    }

    /// A new, authenticated connection over the unix socket, so past any proxy and TLS.
    /// It waits at most 10 s for a reply.
    pub fn connection(&self) -> Result<Connection> {
        let mut login = RedisConnectionInfo::default().set_skip_set_lib_name();
        if let Some(password) = &self.settings.password {
            login = login.set_password(password);
        }
        let address = redis::ConnectionAddr::Unix(self.socket_path()).into_connection_info()?;
        let client = redis::Client::open(address.set_redis_settings(login))?;
        let connection = client.get_connection_with_timeout(QUERY_TIMEOUT)?;
        connection.set_read_timeout(Some(QUERY_TIMEOUT))?;
        Ok(connection)
    }

    /// Runs one command on a [`connection`](Self::connection) of its own.
    pub fn query<T: FromRedisValue>(&self, command: &[&str]) -> Result<T> {
        if command.is_empty() {
            return Err(Error::invalid("the command is empty"));
        }
        Ok(redis::Cmd::new().arg(command).query(&mut self.connection()?)?)
    }

    /// Changes a setting now, and for later restarts too.
    pub fn set_config(&self, key: &str, value: impl Display) -> Result<()> {
        self.query::<()>(&["CONFIG", "SET", key, &value.to_string()])?;
        self.query(&["CONFIG", "REWRITE"])
    }

    /// The keys of database 0 that match a glob pattern, sorted.
    pub fn keys(&self, pattern: &str) -> Result<Vec<String>> {
        let mut keys: Vec<String> = self.query(&["KEYS", pattern])?;
        keys.sort();
        Ok(keys)
    }

    /// One field of `INFO`, such as `role` or `cmdstat_evalsha`.
    pub fn info(&self, field: &str) -> Result<String> {
        let info: InfoDict = self.query(&["INFO", "all"])?;
        info.get(field).ok_or_else(|| Error::invalid(format!("INFO has no field {field}")))
    }

    /// The processor time, user and system, that the server has used since it last started.
    pub fn cpu_seconds(&self) -> Result<f64> {
        let info: InfoDict = self.query(&["INFO", "cpu"])?;
        let seconds = ["used_cpu_user", "used_cpu_sys"].iter().map(|field| info.get::<f64>(field));
        seconds.sum::<Option<f64>>().ok_or_else(|| Error::invalid("INFO has no processor times"))
    }

    /// Whether the server is neither dead nor paused.
    pub fn is_running(&self) -> bool {
        let mut process = self.process.lock();
        process.is_alive() && !process.is_paused()
    }

    /// Crashes the server with SIGKILL, and returns once it is gone. A dead server stays dead.
    pub fn kill(&self) -> Result<()> {
        self.process.lock().kill()?;
        Ok(())
    }

    /// Kills the server if it is alive, and starts it again on the same port.
    ///
    /// It comes back empty, unless it is [persistent](ServerBuilder::persistent) or a snapshot was
    /// saved.
    pub fn restart(&self) -> Result<()> {
        let mut process = self.process.lock();
        process.kill()?;
        let home = self.directory.path();
        if home.join(FIRST_CONFIG_FILE).exists() {
            fs::rename(home.join(FIRST_CONFIG_FILE), home.join(CONFIG_FILE))?;
        }
        *process = spawn(&self.binary, &self.settings, self.port(), home, CONFIG_FILE)?;
        drop(process);
        self.wait_until_answering()
    }

    /// Like [`restart`](Self::restart), but deletes any snapshot and append-only file first.
    pub fn restart_empty(&self) -> Result<()> {
        self.kill()?;
        for name in DATA_FILES {
            let path = self.directory.path().join(name);
            match if path.is_dir() { fs::remove_dir_all(path) } else { fs::remove_file(path) } {
                Err(error) if error.kind() == std::io::ErrorKind::NotFound => {}
                outcome => outcome?,
            }
        }
        self.restart()
    }

    /// Freezes the server with SIGSTOP, and returns once it has stopped. Connections stay open.
    pub fn pause(&self) -> Result<()> {
        self.process.lock().pause()
    }

    /// Lets a paused server go on.
    pub fn resume(&self) -> Result<()> {
        self.process.lock().resume()
    }
}

impl PartialEq for Server {
    fn eq(&self, other: &Self) -> bool {
        self.port() == other.port()
    }
}

impl Eq for Server {}

fn spawn(
    binary: &Binary,
    settings: &ServerBuilder,
    port: u16,
    directory: &Path,
    config: &str,
) -> Result<Process> {
    let log = File::options().create(true).append(true).open(directory.join(LOG_FILE))?;
    let mut command = Command::new(binary.path());
    command.arg(directory.join(config)).args(settings.is_sentinel.then_some("--sentinel"));
    command.stdin(Stdio::null()).stdout(log.try_clone()?).stderr(log);
    if settings.own_group {
        command.gid(port.into());
    }
    Ok(Process::spawn(&mut command, Some(directory))?)
}

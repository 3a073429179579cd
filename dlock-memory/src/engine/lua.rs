//! Runs scripts in Lua 5.1, with Redis's conversions between replies and Lua values.

use std::cell::RefCell;
use std::collections::HashMap;
use std::sync::Arc;

use mlua::{Function, Lua, LuaOptions, MultiValue, StdLib, Value};

use super::commands::integer;
use super::reply::{Reply, Result};
use super::{Engine, packing};

/// A table can hold itself.
const DEEPEST_REPLY: usize = 100;

pub(super) struct Script {
    sha: String,
    source: Vec<u8>,
}

/// Scripts keep no state, so all engines of a thread share one interpreter and what it has compiled.
struct Interpreter {
    lua: Lua,
    run_script: Function,
    compiled: RefCell<HashMap<String, Function>>,
}

thread_local! {
    static INTERPRETER: mlua::Result<Interpreter> = Interpreter::new();
}

impl Script {
    pub(super) fn compile(source: &[u8]) -> Result<Arc<Self>> {
        let script = Self { sha: sha1_smol::Sha1::from(source).hexdigest(), source: source.into() };
        with_interpreter(|interpreter| interpreter.function_of(&script).map(drop))?;
        Ok(Arc::new(script))
    }

    pub(super) fn sha(&self) -> &[u8] {
        self.sha.as_bytes()
    }

    /// `words` are the number of keys, the keys and the arguments.
    pub(super) fn run(&self, engine: &mut Engine, words: &[&[u8]]) -> Result {
        let (count, words) = words.split_first().ok_or("ERR a script needs its number of keys")?;
        let split = usize::try_from(integer(count)?).ok().and_then(|it| words.split_at_checked(it));
        let (keys, arguments) =
            split.ok_or("ERR Number of keys can't be greater than number of args")?;
        with_interpreter(|interpreter| {
            let lua = &interpreter.lua;
            let call = (interpreter.function_of(self)?, list(lua, keys)?, list(lua, arguments)?);
            // Lent for the run, which is how `redis.call` finds it.
            lua.set_app_data(std::mem::take(engine));
            let returned = interpreter.run_script.call(call);
            *engine = lua.remove_app_data().unwrap_or_default();
            to_reply(returned?, DEEPEST_REPLY)
        })
    }
}

fn with_interpreter<T>(act: impl FnOnce(&Interpreter) -> mlua::Result<T>) -> Result<T> {
    let result = INTERPRETER.try_with(|it| act(it.as_ref().map_err(Clone::clone)?));
    let result = result.map_err(|_| "BUSY the thread that runs scripts is ending")?;
    result.map_err(|error| format!("ERR {error}"))
}

impl Interpreter {
    fn new() -> mlua::Result<Self> {
        let libraries = StdLib::TABLE | StdLib::STRING | StdLib::MATH;
        let lua = Lua::new_with(libraries, LuaOptions::default())?;
        let redis = [("pcall", lua.create_function(run_command)?)];
        let structs = [
            ("pack", lua.create_function(packing::pack)?),
            ("unpack", lua.create_function(packing::unpack)?),
        ];
        lua.globals().set("redis", lua.create_table_from(redis)?)?;
        lua.globals().set("struct", lua.create_table_from(structs)?)?;
        let run_script = lua.load(include_str!("sandbox.lua")).eval()?;
        Ok(Self { lua, run_script, compiled: RefCell::default() })
    }

    fn function_of(&self, script: &Script) -> mlua::Result<Function> {
        if let Some(function) = self.compiled.borrow().get(&script.sha) {
            return Ok(function.clone());
        }
        let function = self.lua.load(&script.source).set_name("@user_script").into_function()?;
        self.compiled.borrow_mut().insert(script.sha.clone(), function.clone());
        Ok(function)
    }
}

fn list(lua: &Lua, words: &[&[u8]]) -> mlua::Result<mlua::Table> {
    lua.create_sequence_from(words.iter().copied().map(mlua::BString::from))
}

fn run_command(lua: &Lua, arguments: MultiValue) -> mlua::Result<Value> {
    let to_word = |argument: Value| match argument {
        Value::String(text) => Some(text.as_bytes().to_vec()),
        Value::Integer(number) => Some(number.to_string().into()),
        Value::Number(number) => Some(number.to_string().into()),
        _ => None,
    };
    let words: Option<Vec<Vec<u8>>> = arguments.into_iter().map(to_word).collect();
    let reply = match (words, lua.app_data_mut::<Engine>()) {
        (Some(words), Some(mut engine)) => {
            engine.execute(&words.iter().map(Vec::as_slice).collect::<Vec<_>>())
        }
        _ => Err("ERR Lua redis lib command arguments must be strings or integers".into()),
    };
    to_lua(lua, reply.unwrap_or_else(Reply::Error))
}

fn to_lua(lua: &Lua, reply: Reply) -> mlua::Result<Value> {
    let wrapped = |field, text: &[u8]| lua.create_table_from([(field, lua.create_string(text)?)]);
    Ok(match reply {
        Reply::Nil => Value::Boolean(false),
        Reply::Int(number) => Value::Number(number as f64),
        Reply::Bytes(bytes) => Value::String(lua.create_string(bytes)?),
        Reply::Status(text) => Value::Table(wrapped("ok", &text)?),
        Reply::Error(text) => Value::Table(wrapped("err", text.as_bytes())?),
        Reply::Array(items) => {
            let items = items.into_iter().map(|item| to_lua(lua, item));
            Value::Table(lua.create_sequence_from(items.collect::<mlua::Result<Vec<_>>>()?)?)
        }
    })
}

fn to_reply(value: Value, depth_left: usize) -> mlua::Result<Reply> {
    Ok(match value {
        Value::Boolean(true) => Reply::Int(1),
        Value::Integer(number) => Reply::Int(number),
        Value::Number(number) => Reply::Int(number as i64),
        Value::String(text) => Reply::Bytes(text.as_bytes().to_vec()),
        Value::Table(_) if depth_left == 0 => {
            return Err(mlua::Error::runtime("reached lua stack limit"));
        }
        Value::Table(table) => {
            if let Value::String(text) = table.raw_get("err")? {
                Reply::Error(text.to_string_lossy())
            } else if let Value::String(text) = table.raw_get("ok")? {
                Reply::Status(text.as_bytes().to_vec())
            } else {
                let items = table.sequence_values().map(|item| to_reply(item?, depth_left - 1));
                Reply::Array(items.collect::<mlua::Result<_>>()?)
            }
        }
        _ => Reply::Nil,
    })
}

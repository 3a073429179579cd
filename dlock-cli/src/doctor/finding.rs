//! One line of the doctor's report.

use std::fmt;

use crate::exit::presentable;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Level {
    Ok,
    Warn,
    Fail,
}

pub struct Finding {
    pub level: Level,
    topic: &'static str,
    fact: String,
    fix: Option<String>,
}

impl Finding {
    pub fn new(level: Level, topic: &'static str, fact: impl Into<String>) -> Self {
        Self { level, topic, fact: fact.into(), fix: None }
    }

    pub fn ok(topic: &'static str, fact: impl Into<String>) -> Self {
        Self::new(Level::Ok, topic, fact)
    }

    pub fn warn(topic: &'static str, fact: impl Into<String>) -> Self {
        Self::new(Level::Warn, topic, fact)
    }

    pub fn fail(topic: &'static str, fact: impl Into<String>) -> Self {
        Self::new(Level::Fail, topic, fact)
    }

    /// It is shown unless all is well.
    pub fn fix(self, fix: impl Into<String>) -> Self {
        Self { fix: (self.level != Level::Ok).then(|| fix.into()), ..self }
    }
}

impl Level {
    pub fn only_if(self, applies: bool) -> Self {
        if applies { self } else { Self::Ok }
    }
}

impl fmt::Display for Finding {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let level = match self.level {
            Level::Ok => "ok",
            Level::Warn => "warn",
            Level::Fail => "FAIL",
        };
        write!(f, "  {level:4}  {:11}  {}", self.topic, presentable(&self.fact))?;
        self.fix.iter().try_for_each(|fix| write!(f, "\n{:21}fix: {}", "", presentable(fix)))
    }
}

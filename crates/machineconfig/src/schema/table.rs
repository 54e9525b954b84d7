//! Reads the table. It is part of the binary, so a mistake in it is a bug, and a test finds it.

use std::collections::{BTreeMap, HashMap};
use std::sync::LazyLock;

use super::{Conflict, Field, Format, Record, Type};
use kedge_base::Minor;

pub const FILES: [&str; 9] = [
    include_str!("common.txt"),
    include_str!("legacy-machine.txt"),
    include_str!("legacy-network.txt"),
    include_str!("legacy-cluster.txt"),
    include_str!("kubernetes.txt"),
    include_str!("network.txt"),
    include_str!("storage.txt"),
    include_str!("system.txt"),
    include_str!("schematic.txt"),
];

pub static RECORDS: LazyLock<BTreeMap<&str, Record>> = LazyLock::new(read);

pub fn record(name: &str) -> &'static Record {
    &RECORDS[name]
}

pub fn kind(name: &str) -> Option<&'static Record> {
    RECORDS.get(name).filter(|record| record.is_kind)
}

pub fn kinds() -> impl Iterator<Item = &'static Record> {
    RECORDS.values().filter(|record| record.is_kind)
}

type Choices = HashMap<&'static str, Vec<&'static str>>;

fn read() -> BTreeMap<&'static str, Record> {
    let lines = || {
        FILES
            .iter()
            .flat_map(|file| file.lines())
            .filter(|line| !line.starts_with('#'))
    };
    let choices: Choices = lines()
        .filter_map(|line| line.strip_prefix("choice ")?.split_once(' '))
        .map(|(name, words)| (name, words.split(' ').collect()))
        .collect();
    let mut records: Vec<Record> = Vec::new();
    for line in lines() {
        let words: Vec<_> = line.split_whitespace().collect();
        let [first, second, flags @ ..] = words.as_slice() else {
            continue;
        };
        let flags = Flags(flags);
        match (line.starts_with(' '), *first, records.last_mut()) {
            (false, "choice", _) => {}
            (false, "kind" | "type", _) => records.push(Record {
                name: second,
                is_kind: *first == "kind",
                since: flags.since(),
                fields: Vec::new(),
                control_plane_only: flags.has("controlplane"),
                name_group: flags.value("names"),
                needs: flags.list("needs"),
                conflicts: Vec::new(),
            }),
            (true, "!", Some(record)) => record.conflicts.push(Conflict {
                legacy: second.split('.').collect(),
                only: flags.value("only"),
                with: flags.value("with"),
            }),
            (true, name, Some(record)) => record.fields.push(Field {
                name,
                of: read_type(second, &choices),
                releases: flags.since()..=flags.release("until").unwrap_or(Minor {
                    major: u64::MAX,
                    minor: 0,
                }),
                follows_contract: flags.has("contract"),
                always: flags.has("always"),
                replace: flags.has("replace"),
                keys: flags.list("by"),
                secret: flags.has("secret"),
            }),
            _ => panic!("the schema table has a stray line: {line}"),
        }
    }
    records
        .into_iter()
        .map(|record| (record.name, record))
        .collect()
}

fn read_type(text: &'static str, choices: &Choices) -> Type {
    let behind = |prefix| {
        text.strip_prefix(prefix)
            .map(|rest| Box::new(read_type(rest, choices)))
    };
    let wrapped = (behind("*").map(Type::Optional))
        .or(behind("[]").map(Type::List))
        .or(behind("{}").map(Type::Map));
    wrapped.unwrap_or_else(|| match text {
        "text" => Type::Text,
        "bool" => Type::Bool,
        "int" => Type::Int(i64::MIN.into()..=i64::MAX.into()),
        "u8" => Type::Int(0..=u8::MAX.into()),
        "u16" => Type::Int(0..=u16::MAX.into()),
        "u32" => Type::Int(0..=u32::MAX.into()),
        "u64" => Type::Int(0..=u64::MAX.into()),
        "object" => Type::Object,
        "args" => Type::Args,
        _ => match (Format::named(text), choices.get(text)) {
            (Some(format), _) => Type::Formatted(format),
            (_, Some(words)) => Type::Choice(text, words.clone()),
            _ => Type::Record(text),
        },
    })
}

struct Flags<'a>(&'a [&'static str]);

impl Flags<'_> {
    fn has(&self, flag: &str) -> bool {
        self.0.contains(&flag)
    }

    fn value(&self, key: &str) -> Option<&'static str> {
        self.0
            .iter()
            .find_map(|flag| flag.strip_prefix(key)?.strip_prefix('='))
    }

    fn list(&self, key: &str) -> Vec<&'static str> {
        self.value(key)
            .map(|value| value.split(',').collect())
            .unwrap_or_default()
    }

    fn release(&self, key: &str) -> Option<Minor> {
        self.value(key).map(|value| {
            value
                .parse()
                .expect("the schema table names releases as 1.N")
        })
    }

    fn since(&self) -> Minor {
        self.release("since").unwrap_or(Minor::v1(0))
    }
}

//! Seeded plain files for the differential test, written as people write them.

use rand::RngExt;
use rand::rngs::StdRng;
use rand::seq::IndexedRandom;

const KEYS: [&str; 20] = [
    "token",
    "password",
    "data",
    "stringData",
    "name",
    "y",
    "port",
    "a.b",
    "a:b",
    "clé",
    "'two words'",
    "\"123\"",
    "\"\"",
    "note_unencrypted",
    "key_secret",
    "public",
    "list",
    "mac",
    "'#hash'",
    "'null'",
];
const SCALARS: [&str; 64] = [
    "plain",
    "two words",
    "''",
    "null",
    "~",
    "",
    "true",
    "False",
    "no",
    "on",
    "0",
    "-17",
    "+5",
    "0644",
    "0x1F",
    "0o17",
    "0b101",
    "1_000",
    "9223372036854775807",
    "-9223372036854775808",
    "99999999999999999999",
    "089",
    "1.10",
    "3.0",
    "-0.25",
    ".5",
    "1e3",
    "1e6",
    "1234567.5",
    "1e21",
    "1.5e-7",
    "0.00001",
    "0.1234567890123456789",
    "1.7976931348623157e308",
    "2024-02-29",
    "2024-2-3",
    "2024-02-30",
    "2024-02-29T12:30:00Z",
    "2024-02-29t12:30:00.2500+02:00",
    "2024-02-29 1:2:3",
    "2001-12-14T21:59:43.1-00:00",
    "'2024-02-29'",
    "'1.10'",
    "\"true\"",
    "12:30:45",
    "1.2.3",
    "'a: b'",
    "'it''s #1'",
    "' padded '",
    "\"tab\\there\"",
    "\"nul\\0\\e\"",
    "héllo 世界",
    "\"\\U0001F511\"",
    "'<a&b>'",
    "'*star'",
    "'- dash'",
    "\"crlf\\r\\n\"",
    "!!str 12",
    "!!binary aGVsbG8=",
    "!!float 1",
    "'ENC[not really]'",
    "http://127.0.0.1/a?b=c#d",
    "[]",
    "{}",
];
const FLOW: [&str; 3] = [
    "[1, two, 3.5, null]",
    "{inner: [a, {deep: true}], other: ''}",
    "[[], [[x]], {}]",
];
const BLOCKS: [&str; 4] = ["|", "|-", "|+", ">"];
const COMMENTS: [&str; 4] = ["# a remark", "#tight", "# sops:enc", "# sops:dec é"];
const JSON_SCALARS: [&str; 18] = [
    "null",
    "true",
    "0",
    "-12",
    "9007199254740993",
    "18446744073709551615",
    "1.0",
    "2.5E+3",
    "1e-9",
    "0.30000000000000004",
    "8.41e21",
    "\"\"",
    "\"text\"",
    "\"2024-02-29\"",
    r#""\ud83d\udd11 \u00e9\/""#,
    r#""a\nb\t\"\\""#,
    "\"<&>\u{7f}\u{2028}\"",
    "\"12\"",
];
const DOTENV_VALUES: [&str; 9] = [
    "",
    "plain",
    "a=b c",
    "\"quoted\"",
    "12",
    "one\\ntwo",
    " é # not a comment",
    "C:\\dir",
    "cr\r",
];
pub const RULES: [&str; 10] = [
    "",
    "",
    "unencrypted_suffix: ken",
    "encrypted_suffix: _secret",
    "encrypted_regex: '^(data|stringData|token)$'",
    "unencrypted_regex: '^\\w{4}$'",
    "encrypted_regex: 'o', mac_only_encrypted: true",
    "mac_only_encrypted: true",
    "encrypted_comment_regex: 'sops:enc'",
    "unencrypted_comment_regex: 'sops:dec'",
];

pub struct Generator(pub StdRng);

impl Generator {
    pub fn pick(&mut self, choices: &[&'static str]) -> &'static str {
        choices.choose(&mut self.0).unwrap()
    }

    /// An extension, and a file of that format.
    pub fn file(&mut self) -> (&'static str, Vec<u8>) {
        match self.0.random_range(0..20) {
            0 => (
                "bin",
                (0..self.0.random_range(0..300))
                    .map(|_| self.0.random::<u8>())
                    .collect(),
            ),
            1..3 => ("env", self.dotenv().into()),
            3..6 => ("json", self.json_object(0).into()),
            6..8 => ("yml", [self.map(0), self.map(0)].join("---\n").into()),
            8 => (
                "yaml",
                format!(
                    "base: &base\n{}copy: *base\nmerged:\n  <<: *base\n  own: 1\n",
                    self.map(2)
                )
                .into(),
            ),
            _ => ("yaml", self.map(0).into()),
        }
    }

    fn keys(&mut self) -> Vec<&'static str> {
        let count = self.0.random_range(1..6);
        KEYS.sample(&mut self.0, count).copied().collect()
    }

    fn comment(&mut self, indent: usize) -> String {
        if self.0.random_ratio(1, 7) {
            format!("{:indent$}{}\n", "", self.pick(&COMMENTS))
        } else {
            String::new()
        }
    }

    fn map(&mut self, indent: usize) -> String {
        let keys = self.keys().into_iter();
        let entry = |key| {
            format!(
                "{}{:indent$}{key}:{}",
                self.comment(indent),
                "",
                self.value(indent + 2)
            )
        };
        keys.map(entry).collect::<String>() + &self.comment(indent)
    }

    fn value(&mut self, indent: usize) -> String {
        match self.0.random_range(0..14) {
            0..2 if indent < 7 => format!("\n{}", self.map(indent)),
            2..4 if indent < 7 => {
                let items = 0..self.0.random_range(1..4);
                let item = |_| {
                    format!(
                        "{}{:indent$}-{}",
                        self.comment(indent),
                        "",
                        self.value(indent + 2)
                    )
                };
                format!("\n{}", items.map(item).collect::<String>())
            }
            4 => format!(
                " {}\n{:indent$}first line\n\n{1:indent$}  # indented: too\n\n",
                self.pick(&BLOCKS),
                ""
            ),
            5 => format!(" {}\n", self.pick(&FLOW)),
            6 => format!(" {} {}\n", self.pick(&SCALARS), self.pick(&COMMENTS)),
            _ => format!(" {}\n", self.pick(&SCALARS)),
        }
    }

    fn json_object(&mut self, depth: usize) -> String {
        let keys = self
            .keys()
            .into_iter()
            .map(|key| key.trim_matches(['\'', '"']));
        format!(
            "{{{}}}",
            keys.map(|key| format!("\"{key}\": {}", self.json(depth + 1)))
                .collect::<Vec<_>>()
                .join(",\n")
        )
    }

    fn json(&mut self, depth: usize) -> String {
        match self.0.random_range(0..6) {
            0 if depth < 4 => self.json_object(depth),
            1 if depth < 4 => {
                format!(
                    "[{}]",
                    (0..self.0.random_range(0..4))
                        .map(|_| self.json(depth + 1))
                        .collect::<Vec<_>>()
                        .join(",")
                )
            }
            _ => self.pick(&JSON_SCALARS).into(),
        }
    }

    fn dotenv(&mut self) -> String {
        self.keys()
            .into_iter()
            .map(|key| format!("{}{key}={}\n", self.comment(0), self.pick(&DOTENV_VALUES)))
            .collect()
    }

    /// What a hand or a merge might do to the lines above the metadata.
    pub fn tamper(&mut self, sealed: &str) -> String {
        let mut lines: Vec<String> = sealed.split_inclusive('\n').map(String::from).collect();
        let values = lines
            .iter()
            .position(|line| line.trim_start_matches(['\t', '"']).starts_with("sops"))
            .unwrap()
            .max(1);
        let (one, other) = (
            self.0.random_range(0..values),
            self.0.random_range(0..values),
        );
        match self.0.random_range(0..5) {
            0 => drop(lines.remove(one)),
            1 => lines.swap(one, other),
            2 => {
                lines[one] = lines[one]
                    .replace("type:int", "type:str")
                    .replace("type:bool", "type:int")
            }
            3 => lines[one] = lines[one].replacen('a', "e", 1),
            _ => lines.insert(
                0,
                self.pick(&[
                    "extra: ''\n",
                    "extra: 1\n",
                    "extra_unencrypted: x\n",
                    "# typed in\n",
                ])
                .into(),
            ),
        }
        lines.concat()
    }
}

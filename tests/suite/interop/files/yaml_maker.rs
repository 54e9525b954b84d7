//! YAML text that is full of what parsers disagree on.

use rand::RngExt;
use rand::rngs::Xoshiro256PlusPlus;
use rand::seq::{IndexedRandom, SliceRandom};

#[rustfmt::skip]
pub const SCALARS: [&str; 44] = [
    "a", "two words", "yes", "Off", "y", "True", "~", "", "1", "1.10", "1.0", "0644", "0o17", "0x1F",
    "1_000", "1e3", "1.5e-7", "09", "-.5", "1:20", "1.2.3", "2024-01-02", "'007'", "\"x\"# note",
    "'it''s'", r#""it\'s\t\u00e9""#, "a#b", "!!str 5", "!!int '5'", "!!float 2", "!!binary aGk=",
    "!own 5", "!own yes", "! 5", "<<", "[a, -]", "[http:, b]", "{b: [1, 'c']}#", "[\n\t1,\n\t2]",
    "[]", "{}", "*shared", "*word", "é ✓",
];
#[rustfmt::skip]
const KEYS: [&str; 16] = [
    "a", "b", "c", "d", "e", "on", "n", "80", "0644", "0x10", "1.10", "1e6", "'7'", "2024-01-02",
    "'<<'", "*word",
];
const MERGES: [&str; 3] = ["*shared", "[*shared, {b: 9, c: 9}]", "{a: 8, d: 8}"];
const BLOCKS: [&str; 7] = ["|", "|-", "|+", ">", ">-", "|2", "|# note"];
const LINES: [&str; 5] = ["x = 1", "", "# kept", "  deeper", "y: \"z\""];

pub struct YamlMaker(pub Xoshiro256PlusPlus);

impl YamlMaker {
    pub fn pick<'a>(&mut self, choices: &[&'a str]) -> &'a str {
        choices.choose(&mut self.0).unwrap()
    }

    /// A block map that defines the anchors which its values use.
    pub fn document(&mut self, indent: usize) -> String {
        let pad = " ".repeat(indent);
        let anchors = format!("{pad}shared: &shared {{a: 1, b: 2}}\n{pad}word: &word w\n");
        anchors + &self.map(indent, 2)
    }

    /// As an editor might save it.
    pub fn saved(&mut self, mut text: String) -> String {
        if self.0.random_bool(0.4) {
            text.pop();
        }
        if self.0.random_bool(0.15) {
            text = text.replace('\n', "\r\n");
        }
        text
    }

    /// What follows a key's colon, for a key at this indentation.
    pub fn block(&mut self, indent: usize) -> String {
        let mut text = format!(" {}\n{:indent$}  first\n", self.pick(&BLOCKS), "");
        for _ in 0..self.0.random_range(0..3) {
            text += &format!("{:indent$}  {}\n", "", self.pick(&LINES));
        }
        text
    }

    fn map(&mut self, indent: usize, depth: usize) -> String {
        let mut keys = KEYS.to_vec();
        keys.shuffle(&mut self.0);
        keys.truncate(self.0.random_range(1..4));
        if self.0.random_bool(0.05) {
            keys.push(keys[0]);
        }
        let mut text = String::new();
        for key in keys {
            let value = match self.0.random_range(0..10) {
                0..2 if depth > 0 => format!("\n{}", self.map(indent + 2, depth - 1)),
                2 => format!("\n{:indent$}- {}\n", "", self.pick(&SCALARS)),
                3 | 4 => self.block(indent),
                _ => format!(" {}\n", self.pick(&SCALARS)),
            };
            text += &format!("{:indent$}{key}:{value}", "");
            if self.0.random_bool(0.15) {
                text += &format!("{:indent$}<<: {}\n", "", self.pick(&MERGES));
            }
        }
        text
    }
}

//! Go's YAML libraries accept some text that the standard forbids, and split some differently.
//! This spells it the standard way, on the same lines, for the one parser.

use std::ops::Range;
use std::sync::LazyLock;

use regex::Regex;
use serde_saphyr::granit_parser::{
    ErrorKind, Event, Parser, ScalarStyle, ScanError, StructureStyle,
};
use zeroize::Zeroizing;

use super::Flavor;
use crate::problem::Problem;

/// Each edit costs another parse, and this much text is parsed at most.
const MAX_PARSED_BYTES: usize = 32 << 20;
const MAX_PARSED_BYTES_OF_A_CHART: usize = 256 << 20;
const NEXT_LINE: char = '\u{85}';
const SEPARATORS: [char; 2] = ['\u{2028}', '\u{2029}'];

fn pattern(expression: &str) -> Regex {
    Regex::new(expression).expect("a constant pattern")
}

static AMBIGUOUS: LazyLock<Regex> =
    LazyLock::new(|| pattern(r":[,\]}]|[\[{,]\s*\?|[\[{, ]!\S*,|[\u{85}\u{2028}\u{2029}]"));
static INDENTED_SEPARATOR: LazyLock<Regex> = LazyLock::new(|| pattern(r"([\u{2028}\u{2029}]) +"));
static DOUBLE_QUOTED: LazyLock<Regex> = LazyLock::new(|| pattern(r#"(?s)\A"(?:[^"\\]|\\.)*""#));
static ESCAPE: LazyLock<Regex> = LazyLock::new(|| pattern(r"(?s)\\(')|(\\.)"));
static ALIAS_AS_KEY: LazyLock<Regex> = LazyLock::new(|| pattern(r"\A(\*[\w-]+):"));
static TAG: LazyLock<Regex> = LazyLock::new(|| pattern(r"\A![\w;/?:@&=+$,.!~*'()\[\]%-]*"));
static LINES_WITH_TABS: LazyLock<Regex> = LazyLock::new(|| pattern(r"\A(?: *\t.*\n?)+"));
static INDENTATION: LazyLock<Regex> = LazyLock::new(|| pattern(r"(?m)^[ \t]+"));

type Edit = (Range<usize>, Zeroizing<String>);

fn edit(range: Range<usize>, text: impl Into<String>) -> Edit {
    (range, Zeroizing::new(text.into()))
}

/// Whether the parser might accept the text, and yet read it otherwise than Go.
pub fn is_ambiguous(text: &str) -> bool {
    AMBIGUOUS.is_match(text)
}

/// What Go refuses too is left for the parser to report.
pub fn standardized(text: &str, flavor: Flavor) -> Result<Zeroizing<String>, Problem> {
    let mut text = with_line_breaks(text, flavor)?;
    let budget = match flavor {
        Flavor::Rendered => MAX_PARSED_BYTES_OF_A_CHART,
        _ => MAX_PARSED_BYTES,
    };
    for _ in 0..budget / text.len().max(1) {
        let Some((range, replacement)) = first_edit(&text, flavor) else {
            break;
        };
        text.replace_range(range, &replacement);
    }
    Ok(text)
}

/// Go knows three more line breaks. It keeps two of them in a value, and indents after them.
fn with_line_breaks(text: &str, flavor: Flavor) -> Result<Zeroizing<String>, Problem> {
    if let Some(at) = text.find(SEPARATORS)
        && flavor != Flavor::Rendered
    {
        return Err(Problem::new(
            "has a Unicode line or paragraph separator, which cannot be seen",
        )
        .at_line(text[..at].split('\n').count() as u32)
        .hint(r"remove it, or write it as `\L` or `\P` in double quotes"));
    }
    let text = Zeroizing::new(text.replace(NEXT_LINE, "\n"));
    Ok(INDENTED_SEPARATOR
        .replace_all(&text, "$1")
        .into_owned()
        .into())
}

fn first_edit(text: &str, flavor: Flavor) -> Option<Edit> {
    let mut flow_depth = 0_usize;
    for parsed in Parser::new_from_str_with_options(text, flavor.options()) {
        let (event, span) = match parsed {
            Ok(parsed) => parsed,
            Err(error) => return mend(text, &error, flavor),
        };
        match event {
            Event::SequenceStart { style, .. } | Event::MappingStart { style, .. }
                if flow_depth > 0 || style == StructureStyle::Flow =>
            {
                flow_depth += 1;
            }
            Event::SequenceEnd { .. } | Event::MappingEnd { .. } => {
                flow_depth = flow_depth.saturating_sub(1);
            }
            Event::Scalar { tag: Some(_), .. }
                if let Some(tag) = span.tag_start()
                    && let Some(edit) = unknown_tag(text, tag.byte_offset()?)
                    && text[edit.0.clone()].contains(',') =>
            {
                return Some(edit);
            }
            Event::Scalar {
                value,
                style: ScalarStyle::Plain { .. },
                ..
            } if flow_depth > 0 && !span.is_empty() => {
                if let Some(edit) = split_in_flow(text, span.byte_range()?, &value) {
                    return Some(edit);
                }
            }
            _ => {}
        }
    }
    None
}

/// Between brackets, Go takes the colon of `a:,` for text, and the `?` of `?a` for a key's mark.
fn split_in_flow(text: &str, at: Range<usize>, value: &str) -> Option<Edit> {
    if value.len() > 1 && value.starts_with('?') {
        return Some(edit(at.start..at.start + 1, "? "));
    }
    let rest = text[at.end..].strip_prefix(':')?;
    rest.starts_with([',', ']', '}']).then(|| {
        let quoted = format!("'{}:'", text[at.clone()].replace('\'', "''"));
        edit(at.start..at.end + 1, quoted)
    })
}

/// Go lets a tag hold commas and brackets, as a password that begins with `!` may.
fn unknown_tag(text: &str, at: usize) -> Option<Edit> {
    let tag = TAG.find(&text[at..])?;
    Some(edit(at..at + tag.len(), "!unknown"))
}

fn mend(text: &str, error: &ScanError, flavor: Flavor) -> Option<Edit> {
    let at = error.marker().byte_offset()?;
    let (before, rest) = text.split_at_checked(at)?;
    let line = before.rfind('\n').map_or(0, |end| end + 1);
    let (range, replacement) = match error.kind() {
        // `"x"# note`
        ErrorKind::CommentNotSeparated => edit(at..at, " "),
        // `"it\'s"`
        ErrorKind::UnknownQuotedScalarEscape => {
            let quoted = DOUBLE_QUOTED.find(rest)?.as_str();
            edit(at..at + quoted.len(), ESCAPE.replace_all(quoted, "$1$2"))
        }
        // `[sh, -]`
        ErrorKind::PlainScalarStartsWithDashFlowIndicator if rest.starts_with('-') => {
            edit(at..at + 1, "'-'")
        }
        // `*name: value`
        ErrorKind::UnknownAnchor | ErrorKind::SimpleKeyExpected if rest.starts_with('*') => {
            let end = at + ALIAS_AS_KEY.captures(rest)?[1].len();
            edit(end..end, " ")
        }
        ErrorKind::InvalidTagTerminator | ErrorKind::MissingTagUri => unknown_tag(text, at)?,
        // A `|` on a line of its own, no deeper than its key.
        ErrorKind::SimpleKeyExpected if rest.starts_with(['|', '>']) => edit(at..at, " "),
        // A block of nothing but spaces, above a comment.
        ErrorKind::InvalidBlockScalarIndent if rest.starts_with('#') => edit(line..at, ""),
        // JSON that is indented with tabs.
        ErrorKind::TabInBlockIndentation | ErrorKind::TabInPlainScalar
            if ends_in_flow(&text[..line], flavor) =>
        {
            let lines = LINES_WITH_TABS.find(&text[line..])?.as_str();
            edit(
                line..line + lines.len(),
                INDENTATION.replace_all(lines, " "),
            )
        }
        _ => return None,
    };
    (text[range.clone()] != **replacement).then_some((range, replacement))
}

fn ends_in_flow(text: &str, flavor: Flavor) -> bool {
    Parser::new_from_str_with_options(text, flavor.options())
        .find_map(Result::err)
        .is_some_and(|error| matches!(error.kind(), ErrorKind::UnclosedFlowCollection { .. }))
}

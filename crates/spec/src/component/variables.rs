//! `${kedge:secret:a.b}` in a component's values, Secrets, manifests and credentials. It is filled in
//! after parsing and never looked at again, so a secret cannot add YAML or another variable.

use std::collections::BTreeSet;

use secrecy::{ExposeSecret, SecretString};
use serde_json::Value;

use super::Folder;
use crate::Source;
use crate::files::{Files, SECRETS_FILE};
use crate::stray_secrets::{self, OPENING};
use kedge_base::problem::Problem;
use kedge_model::{Chart, FieldPath, Origin};

type Values = (Value, BTreeSet<FieldPath>);

/// As `Source::text_or_secret`, with the variables in a literal filled in.
pub fn text(source: &Source, key: &[&str]) -> Result<(SecretString, bool), Problem> {
    let (text, is_secret) = source.text_or_secret(key)?;
    if is_secret || !text.expose_secret().contains(OPENING) {
        return Ok((text, is_secret));
    }
    source.files.note_filled(&source.path, key);
    let filled = fill(source.files, text.expose_secret(), source.is_encrypted);
    let filled = filled.map_err(|problem| source.place(key, problem))?;
    Ok((filled.into(), true))
}

/// What is filled in is hidden, like a value from an encrypted file.
pub fn fill_values(folder: &Folder, (mut values, mut hidden): Values) -> Result<Values, Problem> {
    let files = folder.source.files;
    let is_values = |(name, _): &(&str, &str)| name.starts_with("values");
    for (_, path) in files.within(&folder.path).filter(is_values) {
        files.note_filled(path, &[]);
    }
    let is_encrypted = |path: &FieldPath| hidden.iter().any(|it| it.overlaps(path));
    let mut filled = Vec::new();
    fill_all(
        files,
        &mut values,
        FieldPath::default(),
        &is_encrypted,
        &mut filled,
    )
    .map_err(|problem| {
        // The files are merged by now, so one is named only if no other has a variable.
        let has_variable = |(_, path): &(&str, &str)| {
            let text = files.text(path).ok().flatten();
            text.is_some_and(|text| text.contains(OPENING))
        };
        let values = files.within(&folder.path).filter(is_values);
        match values.filter(has_variable).collect::<Vec<_>>()[..] {
            [(_, path)] => problem.in_file(path),
            _ => problem.in_file(&folder.path),
        }
    })?;
    hidden.extend(filled);
    Ok((values, hidden))
}

/// Tells whether there was anything to fill in.
pub fn fill_object(files: &Files, file: &str, object: &mut Value) -> Result<bool, Problem> {
    files.note_filled(file, &[]);
    check_object(object)?;
    let is_encrypted = files.is_encrypted(file);
    let mut filled = Vec::new();
    fill_all(
        files,
        object,
        FieldPath::default(),
        &|_| is_encrypted,
        &mut filled,
    )?;
    Ok(!filled.is_empty())
}

fn check_object(object: &Value) -> Result<(), Problem> {
    let has_variable = |pointer: &&str| {
        let value = object.pointer(pointer);
        value.is_some_and(|value| value.to_string().contains(OPENING))
    };
    let names = [
        "/apiVersion",
        "/kind",
        "/metadata/name",
        "/metadata/namespace",
    ];
    if names.iter().any(has_variable) {
        return Err(
            Problem::new("a secret cannot be in the kind, name or namespace of an object")
                .hint("plans show those; keep the secret in the object's data"),
        );
    }
    let encoded = match object["kind"].as_str() {
        Some("Secret") => Some(("/data", "stringData")),
        Some("ConfigMap") => Some(("/binaryData", "data")),
        _ => None,
    };
    if let Some((pointer, plain)) = encoded.filter(|(pointer, _)| has_variable(pointer)) {
        let key = &pointer[1..];
        let problem =
            format!("`{key}` holds base64, so a `${{kedge:secret:…}}` cannot stand there");
        return Err(Problem::new(problem).hint(format!("move it to `{plain}`")));
    }
    let mut items = object["items"].as_array().into_iter().flatten();
    items.try_for_each(check_object)
}

/// Helm gets a chart's own files as they are.
pub fn check_chart(chart: &Chart, source: &Source) -> Result<(), Problem> {
    let Origin::Git { files, .. } = &chart.origin else {
        return Ok(());
    };
    for (name, bytes) in files.iter() {
        if stray_secrets::line_in(name, &String::from_utf8_lossy(bytes)).is_some() {
            let problem = format!(
                "`${{kedge:secret:…}}` stands in the chart's {name}, where it is not filled in"
            );
            return Err(source
                .problem(&["chart"], problem)
                .hint("have the chart read a value, and set that in the component's values.yaml"));
        }
    }
    Ok(())
}

/// Adds the path of each text that it has changed to `filled`.
fn fill_all(
    files: &Files,
    value: &mut Value,
    path: FieldPath,
    is_encrypted: &dyn Fn(&FieldPath) -> bool,
    filled: &mut Vec<FieldPath>,
) -> Result<(), Problem> {
    match value {
        Value::String(text) if text.contains(OPENING) => {
            *text = fill(files, text, is_encrypted(&path)).map_err(|problem| Problem {
                message: format!("{path}: {}", problem.message),
                ..problem
            })?;
            filled.push(path);
        }
        Value::Array(items) => {
            for (position, item) in items.iter_mut().enumerate() {
                fill_all(files, item, path.join(position), is_encrypted, filled)?;
            }
        }
        Value::Object(map) => {
            for (key, item) in map {
                if key.contains(OPENING) {
                    return Err(Problem::new(
                        "a secret can only be used in a value, not in a key",
                    ));
                }
                fill_all(files, item, path.join(key), is_encrypted, filled)?;
            }
        }
        _ => {}
    }
    Ok(())
}

/// A sealed secret is empty. No part of an encrypted text is quoted.
fn fill(files: &Files, text: &str, is_encrypted: bool) -> Result<String, Problem> {
    let mut pieces = text.split(OPENING);
    let mut filled = pieces.next().unwrap_or_default().to_owned();
    for piece in pieces {
        let (variable, rest) = piece
            .split_once('}')
            .ok_or_else(|| Problem::new("a `${kedge:` has no closing `}`"))?;
        let name = variable.strip_prefix("secret:").ok_or_else(|| {
            Problem::new("unknown `${kedge:…}` variable")
                .hint("a component has only `${kedge:secret:PATH}`")
        })?;
        let secret = match files.secret(&files.default_path(SECRETS_FILE)?, name) {
            Err(problem) if is_encrypted && problem.file.is_none() => Err(Problem::new(
                "a `${kedge:secret:…}` names no single value of the secrets file",
            )),
            secret => secret,
        };
        filled.push_str(secret?.unwrap_or_default().expose_secret());
        filled.push_str(rest);
    }
    Ok(filled)
}

//! The JSON Schemas of values that are not read as their Rust types look. A `title` is what the
//! reference calls one.

use std::borrow::Cow;

use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};

use super::values::{
    AddressRange, Addressing, Boolean, Destination, Endpoint, HumanDuration, Identifier, Label,
    Mac, Shorthand, Size, Within,
};

pub struct Scalar;
pub struct Version;
pub struct Schematic;
pub struct Patches;
pub struct TextOrSecret;

macro_rules! shapes {
    ($($([$($generics:tt)*])? $name:ident $(<$($parameter:ident),*>)? => |$generator:pat_param| $schema:tt)*) => {$(
        impl<$($($generics)*)?> JsonSchema for $name $(<$($parameter),*>)? {
            fn inline_schema() -> bool {
                true
            }

            fn schema_name() -> Cow<'static, str> {
                std::any::type_name::<Self>().into()
            }

            fn json_schema($generator: &mut SchemaGenerator) -> Schema {
                json_schema!($schema)
            }
        }
    )*};
}

shapes! {
    Scalar => |_| {"title": "value", "type": ["string", "number", "boolean"]}
    Version => |_| {
        "title": "version, or `{file: PATH}`",
        "type": ["string", "number", "object"],
        "properties": {"file": {"type": "string"}},
        "required": ["file"],
        "additionalProperties": false,
    }
    Schematic => |_| {"title": "path, id or schematic", "type": ["string", "object"]}
    Patches => |_| {"title": "list of paths or patches", "type": ["array", "string", "object"]}
    TextOrSecret => |generator| {"anyOf": [generator.subschema_for::<Scalar>(), generator.subschema_for::<super::Secret>()]}
    Label => |_| {"title": "name", "type": ["string", "integer"], "pattern": "^[a-z0-9]([a-z0-9-]{0,61}[a-z0-9])?$"}
    Identifier => |_| {"title": "word", "type": ["string", "number"], "pattern": "^[A-Za-z0-9_][A-Za-z0-9_.-]*$"}
    HumanDuration => |_| {"title": "duration", "type": "string", "pattern": "^ *[0-9].*[A-Za-z] *$"}
    Boolean => |_| {"type": "boolean"}
    Mac => |_| {"title": "MAC", "type": "string"}
    AddressRange => |_| {"title": "FIRST-LAST", "type": "string"}
    Destination => |_| {"title": "[USER@]HOST[:PORT]", "type": "string"}
    Endpoint => |_| {"title": "URL", "type": "string"}
    [T] Addressing<T> => |_| {"title": "address", "type": "string"}
    [const SHIFT: u32] Size<SHIFT> => |_| {
        "title": "size",
        "type": ["integer", "string"],
        "minimum": 1,
        "pattern": "^[0-9.]+ *([MGTmgt][Ii]?[Bb]?)?$",
    }
    [const LEAST: u32, const MOST: u32] Within<LEAST, MOST> => |_| {
        "title": format!("{LEAST} to {MOST}"),
        "type": "integer",
        "minimum": LEAST,
        "maximum": MOST,
    }
    [S: JsonSchema, F: JsonSchema] Shorthand<S, F> => |generator| {
        "anyOf": [generator.subschema_for::<S>(), generator.subschema_for::<F>()],
    }
}

//! The tables of Talos's fields agree with themselves.

use kedge_machineconfig::schema::{Dialect, FILES, RECORDS, Type, kinds, record};

#[test]
fn every_type_that_a_field_names_exists() {
    for field in RECORDS.values().flat_map(|record| &record.fields) {
        let mut of = &field.of;
        while let Type::Optional(inner) | Type::List(inner) | Type::Map(inner) = of {
            of = inner;
        }
        if let Type::Record(name) = of {
            assert!(
                RECORDS.contains_key(name),
                "{} has the unknown type {name}",
                field.name
            );
        }
    }
}

#[test]
fn every_conflict_names_a_legacy_field() {
    for conflict in kinds().flat_map(|kind| &kind.conflicts) {
        let found = conflict
            .legacy
            .iter()
            .try_fold(&Type::Record("v1alpha1"), |of, key| match of.pointee() {
                Type::Record(name) => Some(&record(name).field(key, Dialect::NEWEST)?.of),
                _ => None,
            });
        assert!(found.is_some(), "{:?}", conflict.legacy);
    }
}

#[test]
fn every_flag_is_known() {
    let known = "always replace by secret since until contract controlplane names needs only with";
    for line in FILES
        .iter()
        .flat_map(|file| file.lines())
        .filter(|line| !line.starts_with(['#', 'c']))
    {
        for flag in line
            .split_whitespace()
            .skip(2)
            .filter_map(|flag| flag.split('=').next())
        {
            assert!(known.split(' ').any(|word| word == flag), "{line}");
        }
    }
}

use crate::gateway::{
    change_log::{
        catalog::ValueKind as Column,
        effects::values::{InDoubt, argument_of, part_of},
    },
    database::Argument,
    key::KeyType as Key,
    sql::Dialect::{MySql, Postgres},
};

const UUID: &str = "67e55044-10b1-426f-9247-bb680e5fe0c8";

#[test]
fn a_value_is_the_part_that_a_request_for_it_has() {
    let uuid = uuid::Uuid::try_parse(UUID).unwrap();
    let cases: [(&[u8], _, _, &str); 13] = [
        (b"-7", Column::Integer, Key::Integer, "-007"),
        (b"18446744073709551615", Column::Integer, Key::Integer, "18446744073709551615"),
        (b"7", Column::Integer, Key::Text, "7"),
        (b"007 ", Column::Text, Key::Integer, "7"),
        ("İNN".as_bytes(), Column::Text, Key::Lowercase, "Inn"),
        (b"Ann", Column::Binary, Key::Text, "Ann"),
        (UUID.as_bytes(), Column::Uuid, Key::Uuid, UUID),
        (UUID.as_bytes(), Column::Uuid, Key::Text, UUID),
        (b"67E5504410B1426F9247BB680E5FE0C8    ", Column::Text, Key::Uuid, UUID),
        (uuid.as_bytes(), Column::Binary, Key::Uuid, UUID),
        (UUID.as_bytes(), Column::Binary, Key::Uuid, UUID),
        (b"\xfb\xff", Column::Binary, Key::Binary, "-_8"),
        (b"2024-02-09", Column::Date, Key::Date, "2024-2-9"),
    ];
    for (value, column, key, request) in cases {
        assert_eq!(part_of(value, column, key, MySql), Ok(Some(key.fold(request).unwrap())));
    }
}

#[test]
fn a_value_that_no_request_can_name_is_no_part() {
    let cases: [(&[u8], _, _, _); 4] = [
        (b"guest", Column::Text, Key::Uuid, MySql),
        (b"guest", Column::Text, Key::Integer, Postgres),
        (b"\xff", Column::Binary, Key::Text, MySql),
        (b"12345-01-01", Column::Date, Key::Date, Postgres),
    ];
    for (value, column, key, dialect) in cases {
        assert_eq!(part_of(value, column, key, dialect), Ok(None), "{value:?}");
    }
}

#[test]
fn a_value_that_the_database_may_take_for_another_key_is_in_doubt() {
    let cases: [(&[u8], _, _, _); 7] = [
        (b"guest", Column::Text, Key::Integer, MySql),
        (b"9007199254740993", Column::Text, Key::Integer, MySql),
        (b"7.00", Column::Text, Key::Integer, Postgres),
        (b"ab", Column::Binary, Key::Text, Postgres),
        (b"2024-02-09", Column::Date, Key::Integer, MySql),
        (b"2024-02-09 12:00:00", Column::Text, Key::Timestamp, MySql),
        (b"\xff", Column::Text, Key::Text, Postgres),
    ];
    for (value, column, key, dialect) in cases {
        assert_eq!(part_of(value, column, key, dialect), Err(InDoubt), "{value:?}");
    }
}

#[test]
fn an_argument_has_its_columns_type() {
    let most = u64::MAX.to_string();
    assert_eq!(argument_of(most.as_bytes(), Column::Integer), Ok(Argument::Unsigned(u64::MAX)));
    assert_eq!(argument_of(b"7", Column::Text), Ok(Argument::Text("7".into())));
    assert_eq!(argument_of(b"7", Column::Binary), Ok(Argument::Bytes(b"7".into())));
}

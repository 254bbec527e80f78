//! Which collations equate only texts of one family. Under any other, as where `aa` is `å`, a row
//! does not tell which keys find it.

use crate::gateway::sql::Dialect;

const UNICODE_CHARSETS: &str = "utf8 utf8mb3 utf8mb4 ucs2 utf16 utf16le utf32 ascii";
/// A language's own collations have its name or its code among these.
const ROOT_WORDS: &str = "general unicode 520 0900 uca1400 nopad ai as ci cs";

/// On PostgreSQL a name tells that only if the collation comes with the server.
pub fn keeps_to_families(name: &str, dialect: Dialect) -> bool {
    let name = name.to_lowercase();
    let is_among = |word: &str, words: &str| words.split(' ').any(|known| known == word);
    if dialect == Dialect::Postgres {
        return is_among(&name, "default c posix ucs_basic pg_c_utf8 unicode")
            || name.ends_with("-x-icu");
    }
    let (charset, rest) = name.split_once('_').unwrap_or((&name, ""));
    name.ends_with("_bin")
        || is_among(&name, "binary latin1_swedish_ci latin1_swedish_nopad_ci")
        || (is_among(charset, UNICODE_CHARSETS) || charset == "uca1400")
            && rest.split('_').all(|word| is_among(word, ROOT_WORDS))
}

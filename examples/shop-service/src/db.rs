//! The SQL. Nothing here knows about the cache.

use serde::{Deserialize, Serialize};
use sqlx::{QueryBuilder, Result, SqliteConnection, SqlitePool, sqlite::SqliteConnectOptions};
use std::{path::Path, time::Duration};

pub type TenantId = u32;
pub type ProductKey = (TenantId, i64);

#[derive(Serialize, Deserialize)]
pub struct Product {
    name: String,
    cents: u32,
}

pub async fn open(file: &Path) -> Result<SqlitePool> {
    // A dropped loader's SQL runs on, so it waits for a lock no longer than `load_timeout`.
    let options = SqliteConnectOptions::new().busy_timeout(Duration::from_secs(10));
    let db = SqlitePool::connect_with(options.filename(file).create_if_missing(true)).await?;
    sqlx::raw_sql(
        "CREATE TABLE IF NOT EXISTS product (
             tenant INTEGER, id INTEGER, name TEXT NOT NULL, cents INTEGER NOT NULL,
             PRIMARY KEY (tenant, id))",
    )
    .execute(&db)
    .await?;
    Ok(db)
}

pub async fn products(db: SqlitePool, keys: Vec<ProductKey>) -> Result<Vec<(ProductKey, Product)>> {
    let rows: Vec<(TenantId, i64, String, u32)> =
        QueryBuilder::new("SELECT tenant, id, name, cents FROM product WHERE (tenant, id) IN")
            .push_tuples(keys, |mut tuple, (tenant, id)| {
                tuple.push_bind(tenant).push_bind(id);
            })
            .build_query_as()
            .fetch_all(&db)
            .await?;
    let entry = |(tenant, id, name, cents)| ((tenant, id), Product { name, cents });
    Ok(rows.into_iter().map(entry).collect())
}

/// `None` if the tenant has no products, so that an unknown tenant is remembered only briefly.
pub async fn product_ids(db: SqlitePool, tenant: TenantId) -> Result<Option<Vec<i64>>> {
    let query = sqlx::query_scalar("SELECT id FROM product WHERE tenant = ? ORDER BY id");
    let ids = query.bind(tenant).fetch_all(&db).await?;
    Ok((!ids.is_empty()).then_some(ids))
}

pub async fn banner(db: SqlitePool, tenant: TenantId) -> Result<Option<String>> {
    sqlx::query_scalar(
        "SELECT name || ' for only ' || cents || ' cents' FROM product
         WHERE tenant = ? ORDER BY cents, id LIMIT 1",
    )
    .bind(tenant)
    .fetch_optional(&db)
    .await
}

pub async fn save(db: &mut SqliteConnection, key: ProductKey, product: &Product) -> Result<()> {
    let query = sqlx::query("REPLACE INTO product VALUES (?, ?, ?, ?)");
    query.bind(key.0).bind(key.1).bind(&product.name).bind(product.cents).execute(db).await?;
    Ok(())
}

pub async fn halve_prices(db: &mut SqliteConnection, tenant: TenantId) -> Result<()> {
    let query = sqlx::query("UPDATE product SET cents = cents / 2 WHERE tenant = ?");
    query.bind(tenant).execute(db).await?;
    Ok(())
}

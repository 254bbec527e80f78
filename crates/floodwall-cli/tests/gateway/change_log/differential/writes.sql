== insert region
INSERT INTO region (id, name) VALUES ({new region}, {word});
== insert shop
INSERT INTO shop (id, region_id, parent_id, name) VALUES ({new shop}, {region}, {n}, {word});
== insert product
INSERT INTO product (id, shop_id, name, price) VALUES ({new product}, {shop}, {word}, {n});
== insert customer
INSERT INTO customer (id, login, email, token, joined) VALUES ({new customer}, {login}, {email}, {uuid}, {date});
== insert review
INSERT INTO review (id, product_id, customer_id, stars) VALUES ({new review}, {product}, {customer}, {n});
== insert sale
INSERT INTO sale VALUES ({new sale}, {shop}, {n});
== insert banner
INSERT INTO banner (id, line) VALUES ({new banner}, {word});
== rename a region
UPDATE region SET name = {word} WHERE id = {region};
== rename a shop
UPDATE shop SET name = {word} WHERE id = {shop};
== rename a product
UPDATE product SET name = {word} WHERE id = {product};
== change a price
UPDATE product SET price = {n} WHERE id = {product};
== change stars
UPDATE review SET stars = {n} WHERE id = {review};
== change a customer
UPDATE customer SET login = {login}, email = {email}, token = {uuid}, joined = {date} WHERE id = {customer};
== change only the case of a login
UPDATE customer SET login = upper(login), email = upper(email) WHERE id = {customer};
== change notes
UPDATE shop SET note = {word} WHERE id = {shop};
UPDATE product SET note = {word} WHERE id = {product};
== move a shop
UPDATE shop SET region_id = {region} WHERE id = {shop};
== give a shop another parent
UPDATE shop SET parent_id = {shop 2} WHERE id = {shop};
== move a product
UPDATE product SET shop_id = {shop} WHERE id = {product};
== move a review
UPDATE review SET product_id = {product}, customer_id = {customer} WHERE id = {review};
== set foreign keys to null
UPDATE shop SET region_id = NULL WHERE id = {shop};
UPDATE review SET customer_id = NULL WHERE id = {review};
== change a key
UPDATE review SET id = {new review} WHERE id = {review};
== change a key that products refer to
UPDATE shop SET id = {new shop} WHERE id = {shop};
== change a key that reviews refer to
UPDATE product SET id = {new product} WHERE id = {product};
== move a sale, perhaps to another partition
UPDATE sale SET id = {new sale}, shop_id = {shop} WHERE id = {sale};
== change a part of a composite key
DELETE FROM stock WHERE shop_id = {few};
UPDATE stock SET shop_id = {few} WHERE shop_id = {few 2};
== update many rows
UPDATE product SET price = (price + {n}) % 8 + 1 WHERE id % 2 = {n 2} % 2;
== move many rows
UPDATE review SET product_id = {product} WHERE stars > {n};
== delete a review
DELETE FROM review WHERE id = {review};
== delete sales
DELETE FROM sale WHERE shop_id = {shop} OR id = {sale};
== delete a product, which cascades
DELETE FROM product WHERE id = {product};
== delete a shop, which cascades twice
DELETE FROM shop WHERE id = {shop};
== delete a region, which sets null
DELETE FROM region WHERE id = {region};
== delete a customer, which sets null
DELETE FROM customer WHERE id = {customer};
== insert a family in one transaction
BEGIN;
INSERT INTO shop (id, region_id, name) VALUES ({new shop}, {region}, {word});
INSERT INTO product (id, shop_id, name, price) VALUES ({new product}, {new shop}, {word 2}, {n});
INSERT INTO review (id, product_id, stars) VALUES ({new review}, {new product}, {n 2});
COMMIT;
== change a row and break the way to it
BEGIN;
UPDATE shop SET name = {word}, region_id = {region} WHERE id = {shop};
UPDATE product SET shop_id = {shop 2} WHERE shop_id = {shop};
UPDATE review SET product_id = {product} WHERE id = {review};
COMMIT;
== move a row twice
BEGIN;
UPDATE product SET shop_id = {shop} WHERE id = {product};
UPDATE product SET shop_id = {shop 2}, price = {n} WHERE id = {product};
COMMIT;
== several commits at once
UPDATE region SET name = {word} WHERE id = {region};
UPDATE shop SET region_id = {region 2} WHERE region_id = {region};
UPDATE review SET stars = {n} WHERE id = {review};
DELETE FROM product WHERE id = {product};
== delete a row and insert it again
BEGIN;
DELETE FROM product WHERE id = {product};
INSERT INTO product (id, shop_id, name, price) VALUES ({product}, {shop}, {word}, {n});
COMMIT;
== roll back
BEGIN;
DELETE FROM shop WHERE id = {shop};
ROLLBACK;
UPDATE sale SET amount = {n} WHERE id = {sale};
== roll back to a savepoint
BEGIN;
UPDATE product SET price = {n} WHERE id = {product};
SAVEPOINT before_delete;
DELETE FROM review;
ROLLBACK TO SAVEPOINT before_delete;
UPDATE review SET stars = {n} WHERE id = {review};
COMMIT;
== upsert | postgres, sqlite
INSERT INTO stock VALUES ({few}, 1, {n}), ({few 2}, 2, {n}), ({few 3}, 3, {n})
ON CONFLICT (shop_id, product_id) DO UPDATE SET quantity = stock.quantity + 1;
== upsert | mariadb, mysql
INSERT INTO stock VALUES ({few}, 1, {n}), ({few 2}, 2, {n}), ({few 3}, 3, {n}) ON DUPLICATE KEY UPDATE quantity = quantity + 1;
== replace, which cascades | mariadb, mysql, sqlite
REPLACE INTO product (id, shop_id, name, price) VALUES ({product}, {shop}, {word}, {n});
== merge | postgres
MERGE INTO sale USING (VALUES ({sale}), ({new sale})) AS given (id) ON sale.id = given.id
WHEN MATCHED THEN DELETE WHEN NOT MATCHED THEN INSERT VALUES (given.id, {shop}, {n});
== update two tables in one statement | mariadb, mysql
UPDATE shop s JOIN product p ON p.shop_id = s.id SET s.name = {word}, p.price = {n} WHERE p.id = {product};
== write as a statement | mariadb, mysql
SET SESSION binlog_format = STATEMENT;
UPDATE product SET shop_id = {shop}, price = {n} WHERE id = {product};
== write with a minimal image | mariadb, mysql
SET SESSION binlog_row_image = MINIMAL;
UPDATE product SET price = {n} WHERE id = {product};
-- compare
SET SESSION binlog_row_image = MINIMAL;
UPDATE review SET product_id = {product} WHERE id = {review};
== commit in two phases | mariadb, mysql
XA START 'x';
UPDATE shop SET name = {word} WHERE id = {shop};
XA END 'x';
XA PREPARE 'x';
XA COMMIT 'x';
== update beside a value that is stored out of line | postgres
UPDATE product SET note = (SELECT string_agg(md5(n::text), '') FROM generate_series(1, 300 + {n}) n) WHERE id = {product};
-- compare
UPDATE product SET price = {n 2}, shop_id = {shop} WHERE id = {product};
== write to an heir | postgres
INSERT INTO party VALUES ({n}, {shop}, 1) ON CONFLICT (id) DO UPDATE SET shop_id = excluded.shop_id;
UPDATE event SET shop_id = {shop 2} WHERE id = {n 2};
== change a secret | postgres
UPDATE secret SET code = {few}, shop_id = {shop} WHERE id = {n};
== truncate | postgres, mariadb, mysql
TRUNCATE review;
== delete every row | sqlite
DELETE FROM review;
== truncate with a cascade | postgres
TRUNCATE product CASCADE;
== truncate a partition | postgres
TRUNCATE late_sale;
== truncate a partition | mariadb, mysql
ALTER TABLE sale TRUNCATE PARTITION late;
== add a column with a default | postgres, sqlite
BEGIN;
ALTER TABLE region DROP COLUMN extra;
ALTER TABLE region ADD COLUMN extra int DEFAULT {n};
COMMIT;
== add a column before the others | mariadb, mysql
ALTER TABLE region DROP COLUMN extra, ADD COLUMN extra int DEFAULT {n} FIRST;
-- compare
UPDATE region SET name = {word} WHERE id = {region};
== rewrite a column | postgres
ALTER TABLE stock ALTER quantity TYPE int USING quantity + 1;
== rewrite a column | mariadb, mysql
ALTER TABLE stock MODIFY quantity decimal(8, {few});
== swap tables by renaming | postgres, sqlite
BEGIN;
ALTER TABLE banner RENAME TO old_banner;
ALTER TABLE next_banner RENAME TO banner;
ALTER TABLE old_banner RENAME TO next_banner;
COMMIT;
-- compare
UPDATE banner SET line = {word};
== swap tables by renaming | mariadb, mysql
RENAME TABLE banner TO old_banner, next_banner TO banner, old_banner TO next_banner;
-- compare
UPDATE banner SET line = {word};
== replace a view | postgres, mariadb, mysql
CREATE OR REPLACE VIEW dear_product AS SELECT id, shop_id, name FROM product
WHERE price > {few} AND id NOT IN (SELECT id FROM sale WHERE amount > {n});
-- compare
UPDATE sale SET amount = 9 - amount;
== replace a view | sqlite
BEGIN;
DROP VIEW dear_product;
CREATE VIEW dear_product AS SELECT id, shop_id, name FROM product WHERE price > {n};
COMMIT;
== replace a function | postgres
CREATE OR REPLACE FUNCTION stars_of(int) RETURNS int STABLE LANGUAGE sql
AS 'SELECT sum(stars)::int + {n} FROM review WHERE product_id = $1';
== replace a function | mariadb
CREATE OR REPLACE FUNCTION stars_of(wanted int) RETURNS int READS SQL DATA
RETURN (SELECT sum(stars) + {n} FROM review WHERE product_id = wanted);
== change a policy | postgres
ALTER POLICY in_a_region ON secret USING (code <> {few} AND shop_id IN (SELECT shop_id FROM product));
== detach a partition and attach it again | postgres
ALTER TABLE sale DETACH PARTITION late_sale;
-- compare
UPDATE late_sale SET amount = {n};
ALTER TABLE sale ATTACH PARTITION late_sale FOR VALUES FROM (5) TO (MAXVALUE);
== exchange a partition | postgres
BEGIN;
ALTER TABLE sale DETACH PARTITION early_sale;
ALTER TABLE sale ATTACH PARTITION spare_sale FOR VALUES FROM (MINVALUE) TO (5);
ALTER TABLE early_sale RENAME TO old_sale;
ALTER TABLE spare_sale RENAME TO early_sale;
ALTER TABLE old_sale RENAME TO spare_sale;
COMMIT;
-- compare
UPDATE sale SET amount = {n} WHERE id < 5;
== exchange a partition | mariadb, mysql
ALTER TABLE sale EXCHANGE PARTITION early WITH TABLE spare_sale;

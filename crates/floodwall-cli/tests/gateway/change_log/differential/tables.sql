== types of customers | postgres
CREATE COLLATION caseless (provider = icu, locale = 'und-u-ks-level1', deterministic = false);
CREATE TABLE customer (id int PRIMARY KEY, login text COLLATE caseless, email varchar(40), token uuid, joined date, note text);
== types of customers | mariadb
CREATE TABLE customer (id int PRIMARY KEY, login varchar(40) CHARACTER SET latin1 COLLATE latin1_german1_ci, email varchar(40), token uuid, joined date, note text);
== types of customers | mysql
CREATE TABLE customer (id int PRIMARY KEY, login varchar(40) COLLATE utf8mb4_0900_ai_ci, email varchar(40), token char(36), joined date, note text);
== types of customers | sqlite
PRAGMA journal_mode = WAL;
CREATE TABLE customer (id int PRIMARY KEY, login text COLLATE NOCASE, email text, token text, joined date, note text);
== tables
CREATE TABLE region (id int PRIMARY KEY, name varchar(40), extra int);
CREATE TABLE shop (id int PRIMARY KEY, region_id int, parent_id int, name varchar(40), note text,
  FOREIGN KEY (region_id) REFERENCES region (id) ON DELETE SET NULL ON UPDATE CASCADE);
CREATE TABLE product (id int PRIMARY KEY, shop_id int NOT NULL, name varchar(40), price int, note text,
  doubled int GENERATED ALWAYS AS (price * 2) STORED,
  FOREIGN KEY (shop_id) REFERENCES shop (id) ON DELETE CASCADE ON UPDATE CASCADE);
CREATE TABLE review (id int PRIMARY KEY, product_id int NOT NULL, customer_id int, stars int, note text,
  FOREIGN KEY (product_id) REFERENCES product (id) ON DELETE CASCADE ON UPDATE CASCADE,
  FOREIGN KEY (customer_id) REFERENCES customer (id) ON DELETE SET NULL ON UPDATE CASCADE);
CREATE TABLE stock (shop_id int, product_id int, quantity int, PRIMARY KEY (shop_id, product_id));
CREATE TABLE banner (id int PRIMARY KEY, line varchar(40));
CREATE TABLE next_banner (id int PRIMARY KEY, line varchar(40));
CREATE TABLE spare_sale (id int PRIMARY KEY, shop_id int, amount int);
CREATE INDEX product_by_shop ON product (shop_id);
CREATE INDEX review_by_product ON review (product_id);
CREATE VIEW dear_product AS SELECT id, shop_id, name FROM product WHERE price > 2;
CREATE VIEW listing AS SELECT p.id, p.name, s.name AS shop FROM dear_product p JOIN shop s ON s.id = p.shop_id;
CREATE VIEW rating AS SELECT product_id, count(*) AS reviews, max(stars) AS best FROM review GROUP BY product_id;
== partitions, heirs, a function and row security | postgres
CREATE TABLE sale (id int PRIMARY KEY, shop_id int, amount int) PARTITION BY RANGE (id);
CREATE TABLE early_sale PARTITION OF sale FOR VALUES FROM (MINVALUE) TO (5);
CREATE TABLE late_sale PARTITION OF sale FOR VALUES FROM (5) TO (MAXVALUE);
CREATE TABLE event (id int PRIMARY KEY, shop_id int);
CREATE TABLE party (guests int, PRIMARY KEY (id)) INHERITS (event);
CREATE FUNCTION stars_of(int) RETURNS int STABLE LANGUAGE sql
  AS 'SELECT sum(stars)::int FROM review WHERE product_id = $1';
CREATE TABLE secret (id int PRIMARY KEY, shop_id int, code int);
ALTER TABLE secret ENABLE ROW LEVEL SECURITY;
CREATE POLICY in_a_region ON secret
  USING (code > 1 AND shop_id IN (SELECT id FROM shop WHERE region_id IS NOT NULL));
INSERT INTO secret VALUES (1, 1, 5), (2, 1, 1), (3, 2, 4), (4, 3, 3), (5, 4, 2), (6, 5, 8);
INSERT INTO event VALUES (1, 1), (2, 2);
INSERT INTO party VALUES (3, 1, 10), (4, 3, 20);
== partitions and a function | mariadb, mysql
CREATE TABLE sale (id int PRIMARY KEY, shop_id int, amount int)
  PARTITION BY RANGE (id) (PARTITION early VALUES LESS THAN (5), PARTITION late VALUES LESS THAN MAXVALUE);
CREATE FUNCTION stars_of(wanted int) RETURNS int READS SQL DATA
  RETURN (SELECT sum(stars) FROM review WHERE product_id = wanted);
== no partitions | sqlite
CREATE TABLE sale (id int PRIMARY KEY, shop_id int, amount int);
== rows
INSERT INTO region VALUES (1, 'north', 1), (2, 'south', 2), (3, 'east', 3), (4, 'west', 4);
INSERT INTO shop (id, region_id, parent_id, name) VALUES
  (1, 1, NULL, 'tea'), (2, 1, 1, 'jam'), (3, 2, 2, 'oil'), (4, NULL, 2, 'rye'), (5, 3, 5, 'tea');
INSERT INTO product (id, shop_id, name, price) VALUES
  (1, 1, 'tea', 1), (2, 1, 'jam', 4), (3, 1, 'oil', 3), (4, 2, 'tea', 6), (5, 3, 'rye', 2);
INSERT INTO customer (id, login, email, token, joined) VALUES
  (1, 'Ann', 'Ann@x.org', 'aaaaaaaa-0000-4000-8000-000000000000', '2024-02-29'),
  (2, 'bob', 'bob@x.org', 'bbbbbbbb-0000-4000-8000-0000000000bb', '2024-03-01'),
  (3, 'änn', 'BOB@x.org', NULL, '2024-02-29'),
  (4, NULL, NULL, NULL, NULL);
INSERT INTO review (id, product_id, customer_id, stars) VALUES
  (1, 1, 1, 5), (2, 1, 2, 3), (3, 2, 1, 4), (4, 4, NULL, 1), (5, 5, 3, 2), (6, 4, 2, 7);
INSERT INTO stock VALUES (1, 1, 3), (1, 2, 0), (2, 1, 8), (3, 3, 1);
INSERT INTO banner VALUES (1, 'tea'), (2, 'jam'), (3, 'oil'), (4, 'rye');
INSERT INTO next_banner VALUES (1, 'oil'), (2, 'jam'), (5, 'tea'), (6, 'rye');
INSERT INTO sale VALUES (1, 1, 5), (2, 2, 6), (5, 1, 7), (6, 3, 8);
INSERT INTO spare_sale VALUES (1, 3, 1), (3, 1, 2), (4, 4, 3);

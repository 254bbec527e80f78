== an update of the key's own row
UPDATE shop SET name = 'fig' WHERE id = 1;
--
shop/1 product_with_its_shop/1 product_with_its_shop/2 product_with_its_shop/3
== a joined row that nothing refers to, and one that was absent
UPDATE shop SET name = 'fig' WHERE id = 4;
INSERT INTO shop (id, name) VALUES (6, 'nut');
--
shop/4 shop/6
== an insert into a list
INSERT INTO product (id, shop_id, name, price) VALUES (6, 2, 'nut', 5);
--
pages/2/0 pages/2/2 product_with_its_shop/6
== a write to another table, and a rollback
UPDATE review SET stars = 8 WHERE id = 1;
BEGIN;
UPDATE shop SET name = 'nut';
ROLLBACK;
--
== an update within a list | old values
UPDATE product SET name = 'fig' WHERE id = 5;
--
pages/3/0 pages/3/2 product_with_its_shop/5
== a move to another list | old values
UPDATE product SET shop_id = 3 WHERE id = 6;
--
pages/2/0 pages/2/2 pages/3/0 pages/3/2 product_with_its_shop/6
== a delete from a list | old values
DELETE FROM product WHERE id = 6;
--
pages/3/0 pages/3/2 product_with_its_shop/6
== an update of columns that are not read | old values
UPDATE shop SET note = 'unread';
UPDATE product SET note = 'unread', price = price + 1;
--

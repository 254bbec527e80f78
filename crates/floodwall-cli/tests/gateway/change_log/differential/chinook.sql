== rename a track
UPDATE Track SET Name = {word} WHERE TrackId = {n};
== rename an artist
UPDATE Artist SET Name = {word} WHERE ArtistId = {few};
== rename a genre of many tracks
UPDATE Genre SET Name = {word} WHERE GenreId = {few};
== move a track
UPDATE Track SET AlbumId = {n}, GenreId = {few} WHERE TrackId = {n 2};
== move an album
UPDATE Album SET ArtistId = {n}, Title = {word} WHERE AlbumId = {n 2};
== lengthen many tracks
UPDATE Track SET Milliseconds = Milliseconds + 1000 WHERE TrackId % 8 = {n} - 1;
== change every track
UPDATE Track SET UnitPrice = {n};
== sell a track
INSERT INTO InvoiceLine SELECT max(InvoiceLineId) + 1, {n}, {n 2}, 1, {few} FROM InvoiceLine;
== refund a track
DELETE FROM InvoiceLine WHERE TrackId = {n};
== move an invoice
UPDATE Invoice SET CustomerId = {n} WHERE InvoiceId = {n 2};
== change a playlist
BEGIN;
DELETE FROM PlaylistTrack WHERE TrackId = {n};
INSERT INTO PlaylistTrack VALUES ({n 2}, {n});
COMMIT;
== change a customer
UPDATE Customer SET Email = {email}, SupportRepId = {n} WHERE CustomerId = {few};
== change an employee
UPDATE Employee SET LastName = {word}, ReportsTo = {n} WHERE EmployeeId = {n 2};

"""The demo catalog. Each category has ten products, each written as an emoji and a name."""

PRODUCTS_BY_CATEGORY = {
    "Coffee & tea": "☕ espresso cups, 🫘 coffee beans, 🫖 teapot, 🍵 matcha set, 🥛 milk frother, "
    "⚙️ burr grinder, 🍪 biscotti, 🍃 green tea, 🧋 travel tumbler, ⚖️ brewing scale",
    "Camping": "⛺ two-person tent, 🎒 backpack, 🔦 headlamp, 🥾 hiking boots, 🧭 compass, "
    "🔥 camp stove, 💤 sleeping bag, 🗺️ trail map, 🪓 hatchet, 🏮 lantern",
    "Home office": "⌨️ keyboard, 🖱️ wireless mouse, 🖥️ monitor, 💻 laptop stand, 🪑 desk chair, "
    "💡 desk lamp, 📓 notebook, 🖋️ fountain pen, 🔌 USB-C dock, 🖨️ printer",
    "Garden": "🪴 planter, 🌱 seed kit, 🧤 garden gloves, ✂️ pruning shears, 🌷 tulip bulbs, "
    "🪣 watering can, 🌿 herb box, 🐦 bird feeder, 🌻 sunflower seeds, 🍅 tomato cage",
    "Kitchen": "🍳 skillet, 🔪 chef’s knife, 🥘 Dutch oven, 🥣 mixing bowls, 🧂 salt mill, "
    "🍝 pasta maker, 🥄 measuring spoons, 🍞 loaf tin, ⏲️ kitchen timer, 🍽️ dinner plates",
    "Running": "👟 trail shoes, ⌚ GPS watch, 🧦 running socks, 🩳 split shorts, 🎽 race vest, "
    "🧢 running cap, 💧 soft flask, 🕶️ sunglasses, 🧥 rain shell, 🍌 energy gels",
    "Music": "🎸 guitar, 🎧 headphones, 🎹 digital piano, 🎤 microphone, 🔊 amplifier, "
    "🥁 snare drum, 💿 turntable, 🎻 violin, 🎼 songbook, 🎛️ mixer",
    "Pets": "🦴 chew bone, 🐕 dog lead, 🎾 fetch balls, 🐈 scratching post, 🐟 salmon treats, "
    "🛏️ pet bed, 🐁 toy mouse, 🐾 paw balm, 🥫 dog food, 🪶 feather wand",
    "Baby": "🍼 feeding bottle, 🧸 teddy bear, 👶 baby carrier, 🦆 bath duck, 🌙 night light, "
    "🧷 cloth nappies, 📖 picture book, 🧱 stacking blocks, 🛁 baby bath, 🐑 swaddle",
    "Art & craft": "🎨 watercolours, 🖌️ brush set, ✏️ sketching pencils, 🧶 merino yarn, "
    "🖼️ canvas, 🧵 embroidery kit, 🖍️ oil pastels, 📒 sketchbook, 🏺 modelling clay, 📐 set square",
}
# Per category, in product order: the base price, and the index of the complementary product.
PRICES = {
    "Coffee & tea": (22, 12, 35, 42, 30, 90, 6, 9, 25, 45),
    "Camping": (190, 85, 30, 120, 20, 55, 95, 12, 40, 32),
    "Home office": (70, 35, 240, 40, 210, 45, 10, 50, 110, 130),
    "Garden": (28, 14, 12, 24, 9, 20, 32, 22, 4, 11),
    "Kitchen": (48, 75, 110, 30, 20, 65, 10, 16, 13, 52),
    "Running": (115, 220, 14, 32, 85, 22, 18, 60, 100, 20),
    "Music": (280, 120, 390, 90, 160, 140, 180, 250, 18, 130),
    "Pets": (8, 20, 9, 45, 6, 55, 5, 12, 28, 8),
    "Baby": (11, 22, 95, 6, 26, 30, 10, 24, 34, 20),
    "Art & craft": (32, 18, 12, 10, 15, 24, 16, 14, 13, 7),
}
COMPLEMENTS = {
    "Coffee & tea": (1, 5, 7, 7, 0, 1, 1, 2, 1, 5),
    "Camping": (6, 3, 9, 7, 7, 8, 0, 4, 5, 2),
    "Home office": (1, 0, 8, 8, 5, 4, 7, 6, 3, 6),
    "Garden": (1, 5, 3, 2, 0, 1, 0, 8, 7, 2),
    "Kitchen": (4, 0, 8, 6, 9, 3, 3, 6, 7, 4),
    "Running": (2, 4, 0, 2, 6, 7, 9, 5, 5, 6),
    "Music": (4, 6, 8, 9, 0, 3, 1, 8, 2, 3),
    "Pets": (8, 2, 1, 9, 6, 7, 9, 1, 0, 6),
    "Baby": (5, 6, 9, 8, 9, 0, 1, 6, 3, 4),
    "Art & craft": (1, 4, 7, 5, 1, 3, 7, 2, 1, 2),
}
# Every product exists in each line, at this multiple of its base price.
PRODUCT_LINES = {
    "Classic": 1,
    "Nordic": 1.2,
    "Everyday": 0.8,
    "Premium": 1.6,
    "Heritage": 1.4,
    "Essential": 0.7,
}
BRANDS = ("Alder", "Brightwell", "Corvid", "Dunmore", "Elmfield", "Foxglove", "Greystone")
FIRST_NAMES = (
    *("ada", "ben", "chloe", "dev", "elif", "femi", "grace", "hugo", "ines", "jun"),
    *("kai", "lena", "mateo", "noor", "omar", "priya", "quinn", "rosa", "sam", "tariq"),
)

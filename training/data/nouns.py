"""Frequent English nouns in captions, grouped by their hypernym, for text corruption."""

HYPONYMS = {
    "person": "man woman boy girl child kid lady guy teenager baby player worker rider climber surfer skier chef",
    "people": "men women boys girls children kids teenagers players workers riders friends tourists",
    "animal": "dog puppy cat kitten horse bird cow sheep goat duck elephant giraffe zebra bear fish",
    "animals": "dogs puppies cats horses birds cows goats ducks elephants giraffes zebras bears",
    "vehicle": "car truck bus van taxi train bike bicycle motorcycle boat kayak ship airplane plane tractor",
    "vehicles": "cars trucks buses trains bikes bicycles motorcycles boats airplanes planes",
    "clothing": "shirt jacket coat dress sweater skirt suit jeans shorts pants uniform hat scarf",
    "food": "pizza sandwich cake bread salad soup pasta rice apple banana broccoli cheese",
    "furniture": "table chair sofa couch bed bench desk shelf cabinet stool",
    "building": "house church tower barn castle school temple cabin",
    "place": "beach park street field forest kitchen bathroom garden yard playground market desert",
    "object": "ball frisbee stick kite umbrella bag bottle cup book clock phone laptop camera guitar",
    "plant": "tree flower bush rose cactus",
    "shape": "circle square triangle rectangle",
}
HYPERNYMS = {noun: hypernym for hypernym, nouns in HYPONYMS.items() for noun in nouns.split()}
PLACEHOLDERS = ("thing", "something", "one")
STOP_WORDS = {
    *("the", "and", "are", "its", "his", "her", "two", "for", "with", "from", "into", "over", "near", "down"),
    *("while", "through", *PLACEHOLDERS),
}
